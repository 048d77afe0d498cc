"""The names of the methods, and the options that each takes."""

from typing import Annotated

from pydantic import BeforeValidator

from mindsd_kit.config import values
from mindsd_kit.config.checked import BadKey, Checked


def _box(value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) not in (2, 3):
        raise ValueError("write [frames, height, width] or [height, width]")
    return (1, *(values.count(side, 1) for side in value))[-3:]


Box = Annotated[tuple[int, int, int], BeforeValidator(_box)]
Flag = Annotated[bool, BeforeValidator(values.flag)]


class Options(Checked):
    """A method's own settings. The base class has none."""


class RainFusionOptions(Options):
    window: Box = (1, 8, 8)
    protect_first_frame: Flag = True


METHOD_OPTIONS: dict[str, type[Options]] = {"rainfusion": RainFusionOptions, "dense": Options}


def resolve_method(method: str) -> str:
    return "rainfusion" if method == "auto" else method


def read_options(method: str, options: object) -> Options:
    try:
        return METHOD_OPTIONS[resolve_method(method)].read(options)
    except BadKey as error:
        raise BadKey(("options", *error.path), f"{error.problem} (for method {resolve_method(method)})") from None
