"""What the memory of a request depends on."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from mindsd_kit.loading.pipelines import Parameters

# Where neither the call nor the pipeline's signature gives them: height, width and frames.
_VIDEO, _IMAGE = (720, 1280, 121), (1024, 1024, 1)
_SCALES = ("guidance_scale", "guidance_scale_2", "true_cfg_scale")


class Workload(NamedTuple):
    height: int
    width: int
    frames: int = 1
    batch: int = 1
    is_guided: bool = False
    images: int = 0  # that the call is given

    @classmethod
    def of(cls, pipeline: Any, arguments: Mapping[str, Any]) -> Self:
        """From the keyword arguments of a call of this pipeline, or of this class."""
        parameters = Parameters.of(pipeline).named
        known = {name: each.default for name, each in parameters.items() if each.default is not inspect.Parameter.empty}
        known |= {name: value for name, value in arguments.items() if value is not None}

        def number(name: str, default: float) -> Any:
            return known[name] if isinstance(known.get(name), int | float) and known[name] > 0 else default

        def length(name: str) -> int:
            return len(known[name]) if isinstance(known.get(name), list | tuple) else int(known.get(name) is not None)

        height, width, frames = _VIDEO if {"num_frames", "video"} & parameters.keys() else _IMAGE
        frames = number("segment_frame_length", length("video") if length("video") > 1 else frames)
        samples = number("num_videos_per_prompt", 1) * number("num_images_per_prompt", 1)
        return cls(
            int(number("height", height)),
            int(number("width", width)),
            int(number("num_frames", frames)),
            int(max(length("prompt"), 1) * samples),
            any(number(name, 0) > 1 for name in _SCALES) or not known.keys() & set(_SCALES),
            length("image"),
        )

    @property
    def pixels(self) -> int:
        return self.batch * self.frames * self.height * self.width

    def __str__(self) -> str:
        return f"{self.width}×{self.height}" + f", {self.frames} frames" * (self.frames > 1)
