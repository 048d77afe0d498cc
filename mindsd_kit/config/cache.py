"""The keys under `cache`. docs/caching.md explains each."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, model_serializer, model_validator

from mindsd_kit.config import values
from mindsd_kit.config.checked import BadKey, Checked

CACHE_METHODS = ("replay", "first_block")
DEFAULT_BUDGET = 0.5
FIRST_BLOCK_THRESHOLD = 0.1


def _budget(value: object) -> float:
    budget = values.share(value, example=DEFAULT_BUDGET)
    if budget == 0:
        raise ValueError("it is the share of steps that are computed, so write more than 0, such as 50%")
    return budget


class Cache(Checked):
    """A step cache. Exactly one of `budget` and `threshold` is set."""

    method: Annotated[str, BeforeValidator(lambda value: values.choice(value, CACHE_METHODS))] = "first_block"
    threshold: Annotated[float, BeforeValidator(values.ratio)] | None = None
    budget: Annotated[float, BeforeValidator(_budget)] | None = None
    _from_preset: bool = PrivateAttr(False)

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, keys: dict[str, Any]) -> dict[str, Any]:
        for key in ("threshold", "budget"):
            if key in keys and keys[key] is None:
                raise BadKey((key,), "it has no value; give one, or remove the key")
        if "budget" in keys:
            return {"method": "replay", **keys}
        if "threshold" in keys:
            return keys
        is_replay = isinstance(method := keys.get("method"), str) and method.strip().lower() == "replay"
        return {**keys, "budget": DEFAULT_BUDGET} if is_replay else {**keys, "threshold": FIRST_BLOCK_THRESHOLD}

    @model_validator(mode="after")
    def _has_one_gate(self) -> Self:
        if self.budget is not None and self.method != "replay":
            raise BadKey(("budget",), f"{self.method} takes only a threshold; give that, or write `method: replay`")
        if self.budget is not None and self.threshold is not None:
            raise BadKey(("threshold",), "a budget already fixes which steps run; keep one of the two")
        return self

    @model_serializer
    def _written_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}

    @property
    def from_preset(self) -> bool:
        """The user did not ask for this cache by name, so it may give way."""
        return self._from_preset

    def mark_as_from_preset(self) -> None:
        self._from_preset = True

    def __eq__(self, other: object) -> bool:  # pydantic's would also compare where the two came from
        return isinstance(other, Cache) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(tuple(self))
