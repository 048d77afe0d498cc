"""`--arg key=value`: any further argument of a pipeline's call."""

import inspect
import json
import re
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mindsd_kit.errors import ArgumentError, brief, suggest
from mindsd_kit.generation.io import media
from mindsd_kit.generation.pipeline_call import Parameters

_SET_BY_COMMAND = ("output_type", "return_dict")
_BATCH_SIZES = ("num_videos_per_prompt", "num_images_per_prompt")
_PYTHON_WORDS = {"true": True, "false": False, "none": None}
_FRAMES = re.compile(r"(.*_)?video|mask|controls")


class Frames(NamedTuple):
    """A video that is read once its length is known."""

    path: Path


class Extras:
    """The arguments by name, and the files that they name."""

    def __init__(self, pairs: Sequence[str], parameters: Parameters, flags: Mapping[str, str], name: str) -> None:
        """`flags` has the arguments that a flag of their own sets, and `name` is the pipeline's."""
        self.values: dict[str, Any] = {}
        self.files: list[Path] = []
        self._parameters, self._flags, self._name = parameters, flags, name
        for pair in pairs:
            self._add(pair)

    def _add(self, pair: str) -> None:
        key, equals, text = pair.partition("=")
        key, label = key.strip().replace("-", "_"), f"--arg {brief(pair)}"
        annotation = getattr(self._parameters.named.get(key), "annotation", Any)
        is_media = key.endswith("_image") or re.search(r"Image\.Image|PipelineImageInput", str(annotation))
        # --image takes one picture, and in the user's own pipeline `video` may be anything.
        has_no_flag = (key == "image" and text.startswith("[")) or (key == "video" and not is_media)
        if not (key and equals):
            raise ArgumentError(f"{label}: write key=value, such as max_sequence_length=256")
        if key in self._flags and not has_no_flag:
            raise ArgumentError(f"{label}: use {self._flags[key]} for this")
        if key in _SET_BY_COMMAND:
            raise ArgumentError(f"{label}: the command sets {key} itself; leave it out")
        if key in self.values:
            raise ArgumentError(f"{label}: {key} is given twice; keep one, with a JSON list for several values")
        if not self._parameters.takes(key):
            others = [name for name in self._parameters.named if name not in (*self._flags, *_SET_BY_COMMAND)]
            fix = suggest(key, others) if others else "it has no further arguments, so leave it out"
            raise ArgumentError(f"{label} is not taken by {self._name}; {fix}")
        if is_media or (self._parameters.is_stock and re.fullmatch(rf"{_FRAMES.pattern}|image|reference_images", key)):
            self.values[key] = self._read_media(key, text, label)
            return
        self.values[key] = _read_value(text, annotation, label)
        if key in _BATCH_SIZES and self.values[key] != 1:
            raise ArgumentError(f"{label}: a job makes one result; for several, give --prompts a row for each seed")

    def _read_media(self, key: str, text: str, label: str) -> object:
        path = Path(text).expanduser()
        is_list = text.startswith("[") and not path.exists()
        names = _read_value(text, list, label) if is_list else [text]
        if not (isinstance(names, list) and names and all(isinstance(name, str) and name for name in names)):
            raise ArgumentError(f"""{label}: give a path, or several as in '{key}=["a.png", "b.png"]'""")
        paths = [Path(name).expanduser() for name in names]
        self.files += paths if is_list or not key.endswith("image") else []  # The rest count in a way of their own.
        is_video = _FRAMES.fullmatch(key) or key.endswith("frames")
        if not is_list and (is_video or path.is_dir()):
            media.read_video(path, f"--arg {key}", 1)
            if is_video:
                return Frames(path)
            paths, is_list = media.pictures_in(path), True
        pictures = [media.read_image(path, f"--arg {key}") for path in paths]
        return pictures if is_list or key.endswith("images") else pictures[0]


def _read_value(text: str, annotation: Any, label: str) -> object:
    """JSON if it is that, or else text. The parameter's annotation settles doubts, and catches a wrong kind."""
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        value = _PYTHON_WORDS.get(text.lower(), text)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = [typing.get_origin(kind) or kind for kind in (typing.get_args(annotation) if is_union else [annotation])]
    is_unknown = Any in kinds or inspect.Parameter.empty in kinds or not all(isinstance(kind, type) for kind in kinds)
    if is_unknown or type(value) in kinds or (type(value) is int and float in kinds):
        return value
    if isinstance(value, list) and tuple in kinds:
        return tuple(value)
    if str in kinds:
        return text
    wanted = " or ".join(kind.__name__ for kind in kinds if kind is not types.NoneType)
    writable = {int, float, bool, list, tuple, dict} & set(kinds)
    fix = "write it as in JSON" if writable else "set it in a pipeline of your own, with --pipeline"
    raise ArgumentError(f"{label}: the value must be of type {wanted}; {fix}")
