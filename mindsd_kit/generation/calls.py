"""Turns a job and its recipe into the arguments of a pipeline's call, and refuses what it cannot take."""

import inspect
from typing import Any, NamedTuple

from mindsd_kit.demo.pipeline import DemoPipeline
from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.generation import framing
from mindsd_kit.generation.extras import Extras, Frames
from mindsd_kit.generation.io import media
from mindsd_kit.generation.job import Job
from mindsd_kit.generation.pipeline_call import Parameters
from mindsd_kit.loading.options import PipelineOptions, flag_of
from mindsd_kit.loading.recipe import Recipe

_DEFAULT_FPS = 16
_SAME_NAME = ("prompt", "negative_prompt", "image", "video", "last_image", "height", "width")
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
# These make their video anew, frame for frame. Others go on from it.
_REMAKING = ("WanVACE", "Wan22Vace", "WanVideoToVideo", "CogVideoXVideoToVideo")


class Call(NamedTuple):
    arguments: dict[str, Any]  # all but the generator and the output type
    settings: dict[str, Any]  # for people: the recipe, and the sizes, steps, guidance and fps that are known


class Caller:
    """Knows the call of one pipeline class, or of one modular pipeline."""

    def __init__(
        self, pipeline: Any, options: PipelineOptions, recipe: Recipe | None = None, has_guider: bool = False
    ) -> None:
        pipeline_class = pipeline if isinstance(pipeline, type) else type(pipeline)
        self._options, self._recipe = options, recipe or Recipe()
        self.name = "the demo model" if pipeline_class is DemoPipeline else pipeline_class.__name__
        self._lineage = [base.__name__ for base in pipeline_class.__mro__]
        parameters = Parameters.of(pipeline)
        self._parameters, self._takes = parameters.named, parameters.takes
        self.uses_guider = has_guider and "guidance_scale" not in self._parameters
        self._remakes = self._descends_from(*_REMAKING)
        self.makes_video = self._takes("num_frames") or any(name.endswith("video") for name in self._parameters)
        # Qwen-Image accepts guidance_scale, and ignores it.
        self._is_qwen = self._descends_from("QwenImage") and not self.uses_guider
        guidance = {} if self.uses_guider else {"guidance": "true_cfg_scale" if self._is_qwen else "guidance_scale"}
        self._names = _ARGUMENTS | guidance

        flags = {name: flag_of(setting) for setting, name in self._names.items() if setting != "last_image"}
        flags |= {"generator": "--seed", "seed": "--seed", "frame_rate": "--fps"}
        self.extras = Extras(options.arg or (), parameters, flags, self.name)
        self._rate = next((name for name in ("frame_rate", "fps") if name in self._parameters), "")
        rate = self.extras.values.get(self._rate, self._default(self._rate))
        self.fps = (
            options.fps or (rate if isinstance(rate, int | float) and rate > 0 else self._recipe.fps) or _DEFAULT_FPS
        )
        if options.fps is not None and not self.makes_video:
            raise ArgumentError(f"--fps {options.fps:g}: {self.name} makes images, not videos; leave it out")

    def check(self, job: Job) -> None:
        for setting, argument in self._names.items():
            is_taken = self._takes(argument) or (setting == "frames" and self._remakes)
            if (value := getattr(job, setting)) is not None and not is_taken:
                label = flag_of(setting) if job.file is None else f"{setting} {brief(str(value))}"
                raise ArgumentError(f"{label} is not taken by {self.name}; leave it out, or choose another --model")
        given = self._given(job)
        if job.image is not None and "image" in self.extras.values:
            raise ArgumentError("image is given twice; put every picture in the list of --arg image")
        for name in self._needed(given):
            if name not in given:
                flag = f"--{name}" if name in ("prompt", "image", "video") else f"--arg {name}=..."
                in_row = job.file is not None and name in ("image", "video")
                raise ArgumentError(f"{self.name} needs {flag}" + f', or "{name}" in the row' * in_row)

    def warning(self, job: Job) -> str | None:
        """Says when the guidance scale gives the negative prompt a weight of zero."""
        scale = "true_cfg_scale" if "true_cfg_scale" in self._parameters else "guidance_scale"
        given = self._recommended(job) | self._given(job)
        strength = max(given.get(scale, self._default(scale)) or 0, given.get("guidance_scale_2") or 0)
        is_guided = strength > (0 if self._descends_from("ZImage") else 1)
        if not job.negative_prompt or scale not in self._parameters or is_guided:
            return None
        control = "--guidance" if scale == self._names["guidance"] else f"--arg {scale}"
        return f"the negative prompt has no weight in {self.name} unless {control} is above 1"

    def call(self, job: Job) -> Call:
        """Reads the job's pictures and video."""
        arguments = self._recommended(job) | self._given(job)
        for key in ("image", "last_image"):
            if path := getattr(job, key):
                arguments[key] = media.read_image(path, key if job.file else flag_of(key))
        if job.video is not None:
            arguments["video"] = Frames(job.video)
        rate = framing.read_videos(arguments, job, self._recipe, self._remakes)
        if self._takes("height"):
            framing.set_size(arguments, job, self._recipe, self._remakes)
        if ("image" in arguments or job.video is not None) and self._takes("prompt"):
            arguments.setdefault("prompt", "")
        used: dict[str, Any] = {
            setting: arguments.get(self._names[setting], self._default(self._names[setting]))
            for setting in ("width", "height", "frames", "steps", "guidance")
            if setting in self._names
        }
        if self._is_qwen and (used["guidance"] or 0) > 1 and self._takes("negative_prompt"):
            arguments.setdefault("negative_prompt", " ")  # Without one, it runs unguided.
        if self._options.fps is not None and self._rate:
            arguments.setdefault(self._rate, self._options.fps)
        if not self._takes("num_frames"):
            arguments.pop("num_frames", None)
        used |= {"guidance": job.guidance} if self.uses_guider else {}
        used |= {
            name: value for name, value in arguments.items() if name in (*self._recipe.arguments, *self.extras.values)
        }
        used |= {"fps": self._options.fps or rate or self.fps} if self.makes_video else {}
        known = {name: value for name, value in used.items() if isinstance(value, int | float | str)}
        return Call(arguments, {"recipe": self._recipe.name, **known})

    def _needed(self, given: dict[str, Any]) -> list[str]:
        is_modular = self._descends_from("ModularPipeline")
        is_optional = "Image2Video" not in self.name if is_modular else self._descends_from(*_IMAGE_OPTIONAL)
        needed = ["image"] * ("image" in self._parameters and not is_optional and "video" not in given)
        needed += ["video"] * ("VideoToVideo" in self.name) + ["video"] * (self._remakes and "mask" in given)
        needed += [name for name in ("pose_video", "face_video") if name in self._parameters]
        # The user's own pipeline may bring its prompt, or its embeddings.
        if self._options.model is not None and self._takes("prompt") and not given.keys() & {"image", "video"}:
            needed.append("prompt")
        set_later = ("prompt", "generator", "seed", "output_type")
        empty = (name for name, parameter in self._parameters.items() if parameter.default is parameter.empty)
        return needed + [name for name in empty if name not in set_later]

    def _recommended(self, job: Job) -> dict[str, Any]:
        found = {self._names.get(key, ""): getattr(self._recipe, key) for key in ("steps", "frames", "guidance")}
        found |= {key: x for key, x in self._recipe.arguments.items() if job.guidance is None or "guidance" not in key}
        if self.extras.values.keys() & {"sigmas", "timesteps"}:  # These count the steps themselves.
            del found["num_inference_steps"]
        return {name: value for name, value in found.items() if value is not None and name in self._parameters}

    def _given(self, job: Job) -> dict[str, Any]:
        given = {argument: getattr(job, setting) for setting, argument in self._names.items()}
        return self.extras.values | {name: value for name, value in given.items() if value is not None}

    def _default(self, argument: str) -> Any:
        default = getattr(self._parameters.get(argument), "default", None)
        return None if default is inspect.Parameter.empty else default

    def _descends_from(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self._lineage)
