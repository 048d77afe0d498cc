"""The names of the methods, and the options that each takes."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from mindsd_kit.config import values
from mindsd_kit.config.checked import BadKey, Checked, clean_key, clean_keys, unknown_key
from mindsd_kit.errors import ArgumentTypeError


def _box(value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) not in (2, 3):
        raise ValueError("write [frames, height, width] or [height, width]")
    return (1, *(values.count(side, 1) for side in value))[-3:]


Box = Annotated[tuple[int, int, int], BeforeValidator(_box)]
Flag = Annotated[bool, BeforeValidator(values.flag)]


class Options(Checked):
    """A method's own settings. The base class has none."""


class AdaptiveOptions(Options):
    # None leaves the choice to the device, the model or the schedule.
    order: Annotated[str, BeforeValidator(lambda value: values.choice(value, ["content", "window"]))] | None = None
    protect_first_frame: Flag | None = None
    reuse_steps: Annotated[int, BeforeValidator(lambda value: values.count(value, 1))] | None = None

    @model_validator(mode="after")
    def _has_an_order_to_reuse(self) -> Self:
        if self.order == "window" and self.reuse_steps is not None:
            raise BadKey(("reuse_steps",), "the window order never changes, so there is nothing to reuse; remove it")
        return self


class RainFusionOptions(Options):
    window: Box = (1, 8, 8)
    protect_first_frame: Flag = True


class RainFusionV1Options(Options):
    recall: Annotated[float, BeforeValidator(values.share)] = 0.5
    protect_first_frame: Flag = True


class WindowOptions(Options):
    window: Box | None = None  # None: as large as `sparsity` allows
    tile: Box | None = None
    protect_first_frame: Flag = False


class AdaBsaOptions(Options):
    cdf_threshold: Annotated[float, BeforeValidator(values.share)] = 1.0
    keep_sink: Flag = True
    keep_recent: Flag = True


OptionReader = Callable[[Any], Any]

OPTION_READERS: dict[str, OptionReader] = {
    "auto": AdaptiveOptions.read,
    "adaptive": AdaptiveOptions.read,
    "rainfusion": RainFusionOptions.read,
    "rainfusion_v1": RainFusionV1Options.read,
    "window": WindowOptions.read,
    "ada_bsa": AdaBsaOptions.read,
    "dense": Options.read,
}


def keyword_options(generator: Callable[..., object]) -> OptionReader:
    """A reader for the options of a registered generator: those that its signature takes."""
    given = dict.fromkeys(("grid", "block_size", "sparsity"))
    try:
        signature = inspect.signature(generator)
        taken = signature.bind_partial(None, None, **given).arguments
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"fn must be callable as fn(q, k, *, grid, block_size, sparsity, **options): {error}"
        ) from None
    parameters = signature.parameters.values()
    named = [p for p in parameters if p.name not in taken and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    spellings = {clean_key(p.name): p.name for p in named}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def read(options: Any) -> dict[str, Any]:
        clean_keys(options)  # refuses duplicates, and anything but a mapping
        keywords = {spellings.get(clean_key(str(key)), str(key)): value for key, value in options.items()}
        for key in keywords:
            if key in given or not (takes_any or key in spellings.values()):
                raise unknown_key(key, list(spellings.values()))
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in keywords:
                raise BadKey((parameter.name,), "missing; it has no default, so set it")
        return keywords

    return read


def read_options(method: str, options: object) -> Any:
    try:
        return OPTION_READERS[method](options)
    except BadKey as error:
        raise BadKey(("options", *error.path), f"{error.problem} (for method {method})") from None
