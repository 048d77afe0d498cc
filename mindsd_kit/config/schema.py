"""The keys of a config. docs/configuration.md explains each."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from mindsd_kit.config import values
from mindsd_kit.config.cache import Cache
from mindsd_kit.config.checked import BadKey, Checked, FrozenDict
from mindsd_kit.config.options import OPTION_READERS, Flag, read_options

BACKEND_NAMES = ("auto", "reference", "cpu", "triton", "npu")
PRECISIONS = ("full", "8bit", "auto")
MAX_RULES = 1000


def _version(value: object) -> int:
    if values.count(value) != 1:
        raise ValueError("this release reads version 1; upgrade mindsd-kit, or write 1")
    return 1


def _min_tokens(value: object) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return values.count(value, alternative=", or auto")


def _error_limit(value: object) -> float | None:
    if value is None or (isinstance(value, str) and value.strip().lower() in ("null", "none")):
        return None
    return values.share(value, example=0.1)


def _model_name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("write the name of a pipeline component, such as transformer_2")
    return value.strip().lower()


def _options(value: object) -> object:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError("write a mapping, such as {window: [1, 8, 8]}")
    return value or {}


def _rules(value: object) -> list["Rule"]:
    if not isinstance(value, list | tuple | None) or len(value or ()) > MAX_RULES:
        raise ValueError(f"write a list of up to {MAX_RULES} rules, each starting with '- '")
    rules = []
    for index, rule in enumerate(value or ()):
        try:
            rules.append(rule if isinstance(rule, Rule) else Rule.read(rule))
        except BadKey as error:
            raise error.under(index) from None
    return rules


def _cache(value: object) -> Cache | None:
    return value if value is None or isinstance(value, Cache) else Cache.read(value)


Method = Annotated[str, BeforeValidator(lambda value: values.choice(value, OPTION_READERS))]
MethodOptions = Annotated[dict[str, Any], BeforeValidator(_options), AfterValidator(FrozenDict)]
Share = Annotated[float, BeforeValidator(values.share)]
Amount = Annotated[int | str, BeforeValidator(values.amount)]
Selection = Annotated[str, BeforeValidator(values.selection)]
ErrorLimit = Annotated[float | None, BeforeValidator(_error_limit)]


class Rule(Checked):
    """Other settings for the calls that `model`, `layers` and `steps` all select."""

    model: Annotated[str, BeforeValidator(_model_name)] | None = None
    layers: Selection | None = None
    steps: Selection | None = None
    method: Method | None = None
    options: MethodOptions | None = None
    sparsity: Share | None = None
    max_error: ErrorLimit = None  # A null that is written lifts the limit.

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for key in ("model", "layers", "steps"):
            if key in self.model_fields_set and getattr(self, key) is None:
                raise BadKey((key,), "it has no value; give one, or remove the key to select all")
        if self.method is None and self.options is None and self.sparsity is None and not self.sets_max_error:
            raise BadKey((), "the rule changes nothing; add sparsity, max_error, method or options")
        return self

    @property
    def sets_max_error(self) -> bool:
        return "max_error" in self.model_fields_set

    def to_dict(self) -> dict[str, Any]:
        lifted = {"max_error": None} if self.sets_max_error and self.max_error is None else {}
        return {**self.model_dump(mode="json", exclude_none=True, fallback=repr), **lifted}


class Config(Checked):
    """A validated, frozen config. `load_config` makes one from a preset, a file or a dict."""

    version: Annotated[int, BeforeValidator(_version)] = 1
    method: Method = "auto"
    options: MethodOptions = FrozenDict()
    sparsity: Share = 0.8
    max_error: ErrorLimit = None
    dense_first_steps: Amount = 0
    dense_last_steps: Amount = 0
    dense_first_layers: Amount = 0
    min_tokens: Annotated[int | Literal["auto"], BeforeValidator(_min_tokens)] = "auto"
    backend: Annotated[str, BeforeValidator(lambda value: values.choice(value, BACKEND_NAMES))] = "auto"
    precision: Annotated[str, BeforeValidator(lambda value: values.choice(value, PRECISIONS))] = "full"
    strict: Flag = False
    rules: Annotated[tuple[Rule, ...], BeforeValidator(_rules)] = ()
    cache: Annotated[Cache | None, BeforeValidator(_cache)] = None
    decode: Annotated[str, BeforeValidator(lambda value: values.choice(value, ("stock", "fast")))] = "stock"
    compile: Flag = False
    ulysses: Annotated[int, BeforeValidator(lambda value: values.count(value, 1))] = 1
    guidance_parallel: Flag = False
    shard_weights: Flag | None = None  # None is false, unless the memory plan chooses it.

    @model_validator(mode="after")
    def _options_suit_methods(self) -> Self:
        read_options(self.method, self.options)
        for index, rule in enumerate(self.rules):
            try:
                read_options(rule.method or self.method, rule.options or {})
            except BadKey as error:
                raise error.under("rules", index) from None
        return self

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, "extends"]  # the loader resolves `extends`

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `load_config` reads back."""
        return {**self.model_dump(mode="json", fallback=repr), "rules": [rule.to_dict() for rule in self.rules]}
