"""Frozen pydantic models whose errors name the key, the value and the fix."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mindsd_kit.errors import ConfigError, brief, suggest

KeyPath = tuple[str | int, ...]


class BadKey(ConfigError):
    """A problem at one key. The loader adds the file and line."""

    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{brief(part)[1:-1]}" for part in self.path)
        return f"{key.removeprefix('.')}: {self.problem}" if key else self.problem

    def under(self, *parents: str | int) -> "BadKey":
        return BadKey((*parents, *self.path), self.problem)


def unknown_key(key: str | int, known: list[str]) -> BadKey:
    return BadKey((key,), f"unknown key; {suggest(key, known) if known else 'none is taken here, so remove it'}")


class FrozenDict(dict[str, Any]):
    """Unlike a mapping proxy, this can be copied, pickled and written as JSON."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a config is frozen; pass overrides to load_config or patch")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return FrozenDict, (dict(self),)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def clean_key(key: str) -> str:
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def clean_keys(data: object) -> dict[str, Any]:
    """A mapping with its keys in the schema's spelling."""
    if not isinstance(data, Mapping):
        raise BadKey((), f"{brief(data)} is not a mapping; write `key: value` pairs, with a space after each colon")
    cleaned: dict[str, Any] = {}
    for key, value in data.items():
        name = clean_key(key) if isinstance(key, str) else brief(key)
        if name in cleaned:
            raise BadKey((name,), "duplicate key; keep one")
        cleaned[name] = value
    return cleaned


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, **data: Any) -> None:
        try:
            super().__init__(**data)
        except ValidationError as error:
            raise self._explain(error) from None

    @classmethod
    def read(cls, data: object) -> Self:
        return cls(**clean_keys(data))

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def _explain(cls, error: ValidationError) -> BadKey:
        first = error.errors()[0]
        path, cause = first["loc"], first.get("ctx", {}).get("error")
        if isinstance(cause, BadKey):
            return cause.under(*path)
        if first["type"] == "extra_forbidden":
            return unknown_key(path[0], cls.known_keys())
        return BadKey(path, f"{brief(first['input'])} is not valid; {cause or first['msg']}")
