"""Turns a request and its recipe into the arguments of a pipeline's call, and refuses what it cannot take."""

import contextlib
import functools
import inspect
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from mindsd_kit.demo.vocabulary import parse_prompt
from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.generation import framing
from mindsd_kit.generation.extras import Extras, Frames
from mindsd_kit.generation.io import media
from mindsd_kit.generation.request import INPUTS, Request
from mindsd_kit.loading import skeleton
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.loading.pipelines import Parameters, is_modular, sibling
from mindsd_kit.loading.resolve import ResolvedSpec
from mindsd_kit.loading.spec import flag_of

logger = logging.getLogger("mindsd_kit.notes")

_DEFAULT_FPS = 16
_SAME_NAME = ("prompt", "negative_prompt", *INPUTS, "height", "width")
# The pipeline argument behind each setting.
_ARGUMENTS = {name: name for name in _SAME_NAME} | {"steps": "num_inference_steps", "frames": "num_frames"}
# These take an image but also work from text alone. Signatures do not tell: most editing pipelines default to None.
_IMAGE_OPTIONAL = (
    "FluxKontextPipeline",
    "Flux2Pipeline",
    "Flux2KleinPipeline",
    "Flux2KleinKV",
    "LTXCondition",
    "ZImageOmni",
    "Cosmos2_5_Predict",
)
# For other models than those of the known families, only the pipeline's name tells.
_NAMED_FOR_AN_IMAGE = re.compile("Img2Img|Image2|ImageTo|Inpaint|Pix2Pix|Upscale|Variation")
# These remake their video frame for frame. Others continue it.
_REMAKING = ("WanVACE", "Wan22Vace", "WanVideoToVideo", "CogVideoXVideoToVideo")


class Call(NamedTuple):
    arguments: dict[str, Any]  # all but the generator and the output type
    settings: dict[str, Any]  # for people: the recipe, the sizes, steps and guidance that are known, and further ones
    fps: float


class Caller:
    """Knows the call of one pipeline class, or of one modular pipeline."""

    def __init__(self, resolved: ResolvedSpec, pipeline_class: type) -> None:
        self.pipeline_class, self._resolved, self._recipe = pipeline_class, resolved, resolved.recipe
        checkpoint = resolved.checkpoint
        self._is_modular = is_modular(checkpoint.pipeline)
        self.name = checkpoint.label if pipeline_class is checkpoint.pipeline_class else pipeline_class.__name__
        parameters = Parameters.of(checkpoint.pipeline if self._is_modular else pipeline_class)
        self._parameters, self._takes = parameters.named, parameters.takes
        components = checkpoint.pipeline.components if self._is_modular else checkpoint.parts
        self.uses_guider = "guider" in components and "guidance_scale" not in self._parameters
        self.makes_video = self._takes("num_frames") or any(name.endswith("video") for name in self._parameters)
        self._remakes = self._descends_from(*_REMAKING)
        # Qwen-Image accepts guidance_scale, and ignores it.
        self._is_qwen = self._descends_from("QwenImage") and not self.uses_guider
        guidance = {} if self.uses_guider else {"guidance": "true_cfg_scale" if self._is_qwen else "guidance_scale"}
        self._names = _ARGUMENTS | guidance
        self._rate = next((name for name in ("frame_rate", "fps") if name in self._parameters), "")

        flags = {name: flag_of(setting) for setting, name in self._names.items() if setting != "last_image"}
        flags |= {"generator": "--seed", "seed": "--seed", "frame_rate": "--fps"}
        self._read_extras = functools.partial(Extras, parameters, flags, self.name)
        self._extras_of_flags = functools.lru_cache(1)(self._read_extras)  # A batch's rows all share them.
        self._tried: tuple[str, ...] | None = None

    def extras(self, request: Request) -> Extras:
        if request.arguments:
            return self._read_extras(request.arg, request.arguments)
        return self._extras_of_flags(request.arg)

    def check(self, request: Request) -> None:
        self._check_taken(request)
        self._check_needed(request)
        self._check_values(request)
        self._warn_of_unused_negative_prompt(request)
        if request.arg != self._tried:  # Rows share their --arg, so the pipeline itself is asked about one only.
            self._check_arg(request)

    def outline(self, request: Request) -> Call:
        """The call of a request that may still lack its prompt and its image."""
        self._check_taken(request)
        self._check_values(request)
        return self._call(request)

    def workload(self, call: Call) -> Workload:
        return Workload.of(
            self._resolved.checkpoint.pipeline if self._is_modular else self.pipeline_class, call.arguments
        )

    def _check_taken(self, request: Request) -> None:
        if self._parameters.keys() & {"audio_length_in_s", "audio_end_in_s"}:
            raise ArgumentError(f"{self.name} makes only sound; choose a --model that makes images or videos")
        for setting, argument in self._names.items():
            is_taken = self._takes(argument) or (setting == "frames" and self._remakes)
            if (value := getattr(request, setting)) is not None and not is_taken:
                label = flag_of(setting) if request.file is None else f"{setting} {brief(str(value))}"
                raise ArgumentError(f"{label} is not taken by {self.name}; leave it out, or choose another --model")
        if request.fps is not None and not self.makes_video:
            raise ArgumentError(f"--fps {request.fps:g}: {self.name} makes images, not videos; leave it out")
        if request.image is not None and "image" in self.extras(request).values:
            raise ArgumentError("image is given twice; put every image in the list of --arg image")

    def prepare(self, request: Request, check_size: framing.SizeCheck | None = None) -> Call:
        """Reads the request's images and video, and lets the pipeline's own check see the arguments."""
        call = self._call(request, check_size)
        if (pipeline := self._skeleton) is not None:
            skeleton.check_inputs(pipeline, call.arguments)
        return call

    @functools.cached_property
    def _skeleton(self) -> Any:
        own = self._resolved.skeleton
        is_own = own is None or self.pipeline_class is self._resolved.checkpoint.pipeline_class
        return own if is_own else sibling(self.pipeline_class, own)

    def _check_arg(self, request: Request) -> None:
        call = None
        with contextlib.suppress(ArgumentError):  # An image that cannot be read fails only its row, when that runs.
            call = self._call(request) if request.arg and self._skeleton is not None else None
        if call is not None:
            skeleton.check_inputs(self._skeleton, call.arguments)
            self._tried = request.arg

    def _check_needed(self, request: Request) -> None:
        given, is_row = self._given(request), request.file is not None
        needed = ["image"] * (self._needs_image() and "video" not in given)
        needed += ["video"] * ("VideoToVideo" in self.name or (self._remakes and "mask" in given))
        needed += [name for name in ("pose_video", "face_video") if name in self._parameters]
        # The user's own pipeline may bring its prompt.
        has_no_subject = self._takes("prompt") and not given.keys() & {"prompt", "prompt_embeds", "image", "video"}
        if has_no_subject and is_row:
            raise ArgumentError('the row has no prompt; add "prompt": "..."')
        needed += ["prompt"] * (has_no_subject and self._resolved.spec.model is not None)
        required = (name for name, parameter in self._parameters.items() if parameter.default is parameter.empty)
        needed += [name for name in required if name not in ("prompt", "generator", "seed", "output_type")]
        for name in needed:
            if name not in given:
                flag = f"--{name}" if name in ("prompt", "image", "video") else f"--arg {name}=..."
                in_row = is_row and name in ("image", "video")
                raise ArgumentError(f"{self.name} needs {flag}" + f', or "{name}" in the row' * in_row)

    def _needs_image(self) -> bool:
        if "image" not in self._parameters:
            return False
        if self._is_modular or not self._resolved.checkpoint.has_family:
            return bool(_NAMED_FOR_AN_IMAGE.search(self.name))
        return not self._descends_from(*_IMAGE_OPTIONAL)

    def _check_values(self, request: Request) -> None:
        checkpoint = self._resolved.checkpoint
        if self._resolved.spec.is_demo and request.prompt is not None:
            parse_prompt(request.prompt)
        if checkpoint.model is not None:
            framing.check_size(request, self._recipe)
        is_flux = checkpoint.classes.get("transformer") == "FluxTransformer2DModel"
        if is_flux and (request.guidance or 0) > 1 and not checkpoint.config("transformer").get("guidance_embeds"):
            raise ArgumentError(f"guidance {request.guidance:g}: this FLUX model has no guidance; leave it out")

    def _warn_of_unused_negative_prompt(self, request: Request) -> None:
        scale = "true_cfg_scale" if "true_cfg_scale" in self._parameters else "guidance_scale"
        if not request.negative_prompt or scale not in self._parameters:
            return
        given = self._recommended(request) | self._given(request)
        strength = max(given.get(scale, self._default(scale)) or 0, given.get("guidance_scale_2") or 0)
        if strength <= (0 if self._descends_from("ZImage") else 1):
            control = "--guidance" if scale == self._names["guidance"] else f"--arg {scale}"
            logger.warning(f"the negative prompt has no weight in {self.name} unless {control} is above 1")

    def _call(self, request: Request, check_size: framing.SizeCheck | None = None) -> Call:
        arguments = self._recommended(request) | self._given(request)
        for key in INPUTS:
            if isinstance(path := getattr(request, key), Path):
                label = key if request.file else flag_of(key)
                arguments[key] = Frames(path) if key == "video" else media.read_image(path, label)
        input_rate = framing.read_videos(arguments, request, self._recipe, self._remakes)
        if self._takes("height"):
            framing.set_size(arguments, request, self._recipe, self._remakes, check_size)
        has_input = "image" in arguments or request.video is not None
        if has_input and self._takes("prompt") and "prompt_embeds" not in arguments:
            arguments.setdefault("prompt", "")
        used: dict[str, Any] = {
            setting: arguments.get(self._names[setting], self._default(self._names[setting]))
            for setting in ("width", "height", "frames", "steps", "guidance")
            if setting in self._names
        }
        is_guided_qwen = self._is_qwen and (used["guidance"] or 0) > 1
        if is_guided_qwen and self._takes("negative_prompt") and "negative_prompt_embeds" not in arguments:
            arguments.setdefault("negative_prompt", " ")  # Without one, it runs unguided.
        if request.fps is not None and self._rate:
            arguments.setdefault(self._rate, request.fps)
        if not self._takes("num_frames"):
            arguments.pop("num_frames", None)
        own_rate = arguments.get(self._rate, self._default(self._rate))
        own_rate = own_rate if isinstance(own_rate, int | float) and own_rate > 0 else self._recipe.fps
        fps = request.fps or input_rate or own_rate or _DEFAULT_FPS

        used |= {"guidance": request.guidance} if self.uses_guider else {}
        used |= {name: value for name, value in arguments.items() if name in self._recipe.arguments}
        known = {name: value for name, value in used.items() if isinstance(value, int | float | str)}
        settings = {"recipe": self._recipe.name, **known, **self.extras(request).described}
        return Call(arguments, settings | ({"fps": fps} if self.makes_video else {}), fps)

    def _recommended(self, request: Request) -> dict[str, Any]:
        recipe = self._recipe
        found = {self._names.get(key, ""): getattr(recipe, key) for key in ("steps", "frames", "guidance")}
        found |= {key: x for key, x in recipe.arguments.items() if request.guidance is None or "guidance" not in key}
        if self.extras(request).values.keys() & {"sigmas", "timesteps"}:  # These count the steps themselves.
            del found["num_inference_steps"]
        return {name: value for name, value in found.items() if value is not None and name in self._parameters}

    def _given(self, request: Request) -> dict[str, Any]:
        given = {argument: getattr(request, setting) for setting, argument in self._names.items()}
        return self.extras(request).values | {name: value for name, value in given.items() if value is not None}

    def _default(self, argument: str) -> Any:
        default = getattr(self._parameters.get(argument), "default", None)
        return None if default is inspect.Parameter.empty else default

    def _descends_from(self, *prefixes: str) -> bool:
        return any(base.__name__.startswith(prefixes) for base in self.pipeline_class.__mro__)
