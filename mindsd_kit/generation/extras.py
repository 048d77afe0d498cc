"""`--arg key=value`: any further argument of a pipeline's call."""

import inspect
import json
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mindsd_kit.errors import ArgumentError, brief, suggest
from mindsd_kit.generation.io import media
from mindsd_kit.loading.pipelines import Parameters

_SET_BY_COMMAND = ("output_type", "return_dict")
_BATCH_SIZES = ("num_videos_per_prompt", "num_images_per_prompt", "batch_size")
_PYTHON_WORDS = {"true": True, "false": False, "none": None}
_FRAMES = re.compile(r"(.*_)?video|mask|controls")


class Frames(NamedTuple):
    """A video that is read once its length is known."""

    path: Path


class Extras:
    """The further arguments of one request: their values, what to record of each, and the files that they name."""

    def __init__(
        self,
        parameters: Parameters,
        flags: Mapping[str, str],
        name: str,
        pairs: Sequence[str],
        python_values: Mapping[str, Any] = {},
    ) -> None:
        """`flags` has the arguments that a flag of their own sets, and `name` is the pipeline's."""
        self.values: dict[str, Any] = {}
        self.described: dict[str, Any] = {}  # as JSON, with files named without their folders
        self.files: list[Path] = []
        self._parameters, self._flags, self._name = parameters, flags, name
        for pair in pairs:
            self._add_text(pair)
        for key, value in python_values.items():
            self._add_value(key, value)

    def _add_text(self, pair: str) -> None:
        key, equals, text = pair.partition("=")
        key, label = key.strip().replace("-", "_"), f"--arg {brief(pair)}"
        if not (key and equals):
            raise ArgumentError(f"{label}: write key=value, such as max_sequence_length=256")
        # --image takes one image, and in the user's own pipeline `video` may be anything.
        has_no_flag = (key == "image" and text.startswith("[")) or (key == "video" and not self._is_media(key))
        self._check_key(key, label, has_no_flag)
        if self._is_media(key):
            self.values[key] = self._read_media(key, text, label)
        else:
            self._keep(key, _read_value(text, self._annotation(key), label), label)

    def _add_value(self, key: str, value: object) -> None:
        label = f"{key}={brief(value)}"
        self._check_key(key, label, has_no_flag=key == "image")
        paths = value if isinstance(value, list) and value else [value]
        if self._is_media(key) and all(isinstance(path, str | os.PathLike) for path in paths):
            text = json.dumps(list(map(str, paths))) if paths is value else str(value)
            self.values[key] = self._read_media(key, text, label)
        else:
            self._keep(key, value, label)

    def _check_key(self, key: str, label: str, has_no_flag: bool) -> None:
        if key in self._flags and not has_no_flag:
            raise ArgumentError(f"{label}: use {self._flags[key]} for this")
        if key in _SET_BY_COMMAND:
            raise ArgumentError(f"{label}: mindsd sets {key} itself; leave it out")
        if key in self.values:
            raise ArgumentError(f"{label}: {key} is given twice; keep one, with a JSON list for several values")
        if not self._parameters.takes(key):
            others = [name for name in self._parameters.named if name not in (*self._flags, *_SET_BY_COMMAND)]
            fix = suggest(key, others) if others else "it has no further arguments, so leave it out"
            raise ArgumentError(f"{label} is not taken by {self._name}; {fix}")

    def _keep(self, key: str, value: object, label: str) -> None:
        if key in _BATCH_SIZES and value != 1:
            raise ArgumentError(f"{label}: a request makes one result; for several, repeat --seed")
        self.values[key] = value
        self.described[key] = json.loads(json.dumps(value, skipkeys=True, default=lambda _: "(given in Python)"))

    def _annotation(self, key: str) -> Any:
        return getattr(self._parameters.named.get(key), "annotation", Any)

    def _is_media(self, key: str) -> bool:
        if key.endswith("_image") or re.search(r"Image\.Image|PipelineImageInput", str(self._annotation(key))):
            return True
        return self._parameters.is_stock and bool(re.fullmatch(rf"{_FRAMES.pattern}|image|reference_images", key))

    def _read_media(self, key: str, text: str, label: str) -> object:
        path = Path(text).expanduser()
        is_list = text.startswith("[") and not path.exists()
        names = _read_value(text, list, label) if is_list else [text]
        if not (isinstance(names, list) and names and all(isinstance(name, str) and name for name in names)):
            raise ArgumentError(f"""{label}: give a path, or several as in '{key}=["a.png", "b.png"]'""")
        paths = [Path(name).expanduser() for name in names]
        self.described[key] = [file.name for file in paths] if is_list else path.name
        self.files += paths if is_list or not key.endswith("image") else []  # The rest count in a way of their own.
        is_video = _FRAMES.fullmatch(key) or key.endswith("frames")
        if not is_list and (is_video or path.is_dir()):
            media.read_video(path, f"--arg {key}", 1)
            if is_video:
                return Frames(path)
            paths, is_list = media.pictures_in(path), True
        images = [media.read_image(path, f"--arg {key}") for path in paths]
        return images if is_list or key.endswith("images") else images[0]


def _read_value(text: str, annotation: Any, label: str) -> object:
    """JSON if it is that, or else text. The parameter's annotation settles doubts, and catches a wrong kind."""
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        value = _PYTHON_WORDS.get(text.lower(), text)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = [typing.get_origin(kind) or kind for kind in (typing.get_args(annotation) if is_union else [annotation])]
    is_unknown = Any in kinds or inspect.Parameter.empty in kinds or not all(isinstance(kind, type) for kind in kinds)
    if isinstance(value, list) and _has_wrong_items(value, annotation):
        raise ArgumentError(f"{label}: the list must hold numbers, as in [1, 2]")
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


def _has_wrong_items(items: list[Any], annotation: Any) -> bool:
    kinds = re.findall(r"[Ll]ist\[(\w+)", str(annotation))
    return bool(kinds) and set(kinds) <= {"int", "float"} and not all(type(item) in (int, float) for item in items)
