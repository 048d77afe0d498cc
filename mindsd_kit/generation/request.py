"""What to generate, apart from the model that does it. Needs no torch."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from pydantic import BeforeValidator, Field, InstanceOf

from mindsd_kit.config.checked import Checked
from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.generation.io.encoding import SUFFIXES
from mindsd_kit.generation.io.output_files import can_encode
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.spec import MAX_FRAMES, MAX_GUIDANCE, MAX_SEED, MAX_SIDE, MAX_STEPS

MAX_PROMPT_LENGTH = 20_000
INPUTS = ("image", "video", "last_image")
ALIASES = {"num_frames": "frames", "num_inference_steps": "steps", "guidance_scale": "guidance"}
_MAX_PROBLEMS = 10


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


def _file_name(value: object) -> str:
    name = str(value).strip() if type(value) in (str, int) else ""
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", name) or not can_encode(name):
        raise ValueError("it has a character that file names here cannot hold; remove that")
    if not re.fullmatch(r"[^./\\][^/\\]*", name) or len(name.encode()) > 200:
        raise ValueError("write a file's name of at most 200 bytes, without a folder or a leading dot")
    return name


_Number = BeforeValidator(_not_boolean)
_Image = InstanceOf[Image.Image]
_Text = Annotated[str, Field(max_length=MAX_PROMPT_LENGTH)]


class Request(Checked):
    """One generation. None leaves a setting to the recipe."""

    prompt: _Text | None = None
    negative_prompt: _Text | None = None
    image: Path | _Image | None = None
    seed: Annotated[int, Field(ge=0, le=MAX_SEED), _Number] = 0
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS), _Number] | None = None
    height: Annotated[int, Field(ge=1, le=MAX_SIDE), _Number] | None = None
    width: Annotated[int, Field(ge=1, le=MAX_SIDE), _Number] | None = None
    frames: Annotated[int, Field(ge=1, le=MAX_FRAMES), _Number] | None = None
    guidance: Annotated[float, Field(ge=0, le=MAX_GUIDANCE), _Number] | None = None
    video: Path | Annotated[list[_Image], Field(min_length=1)] | None = None
    last_image: Path | _Image | None = None
    lora: tuple[Lora, ...] | None = None  # in place of the model's LoRAs
    name: Annotated[str, BeforeValidator(_file_name)] | None = None  # of a row's file
    fps: Annotated[float, Field(ge=1, le=240), _Number] | None = None
    arg: tuple[str, ...] = ()  # further arguments of the pipeline's call, each written as `key=value`
    arguments: dict[str, Any] = Field(default_factory=dict)  # the same, as Python values
    file: Path | None = None  # with `line`, where the row was written
    line: int | None = None

    @property
    def suffix(self) -> str:
        """Of the name, if that names a format."""
        suffix = os.path.splitext(self.name or "")[1]
        return suffix if suffix.lower() in SUFFIXES else ""

    @property
    def label(self) -> str:
        """Tells it from the others of its batch."""
        return f"seed {self.seed}" if self.line is None else f"line {self.line}"

    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SETTINGS}


# Those that a row of a batch can have.
SETTINGS = [key for key in Request.model_fields if key not in ("fps", "arg", "arguments", "file", "line")]


class Problems:
    """Collects the mistakes in a file, so that one run shows several."""

    def __init__(self) -> None:
        self._found: list[str] = []

    @contextlib.contextmanager
    def at(self, file: Path | None, line: int | None) -> Iterator[None]:
        try:
            yield
        except MindsdError as error:
            if len(self._found) == _MAX_PROBLEMS:
                self._found.append(f"and more, from line {line} on")
                self.raise_any()
            if file is None:
                raise
            self._found.append(f"{file}:{line}: {error}")

    def raise_any(self) -> None:
        if self._found:
            raise ArgumentError("\n".join(self._found)) from None
