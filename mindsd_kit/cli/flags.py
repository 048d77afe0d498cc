"""Flags that several commands share."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mindsd_kit.errors import ArgumentError
from mindsd_kit.loading.spec import (
    MAX_FLOW_SHIFT,
    MAX_FRAMES,
    MAX_GUIDANCE,
    MAX_SEED,
    MAX_SIDE,
    MAX_STEPS,
    MIN_FLOW_SHIFT,
    ModelSpec,
    flag_of,
)

if TYPE_CHECKING:
    from mindsd_kit.generation.request import Request

ConfigName = Annotated[
    str | None, Option(help="turbo, quality, balanced (the default), fast, rainfusion, dense, or a YAML file.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output files that exist.")]
Compile = Annotated[bool, Option("--compile", help="Compile the model's blocks. The first step is slow.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Prompts = Annotated[
    Path | None, Option(help="A file with one prompt a line, a CSV table or JSON. Other flags are each row's defaults.")
]


# One for each field of ModelSpec.
_MODEL_FLAGS = {
    "model": Option(help="A hub id or a diffusers folder. Default: the built-in demo."),
    "pipeline": Option(metavar="MODULE:FUNCTION", help="Your function that returns a pipeline, instead of --model."),
    "transformer": Option(metavar="[transformer_2=]FILE", help="A GGUF or safetensors file, in place of the model's."),
    "lora": Option(metavar="[transformer_2=]FILE[:STRENGTH]", help="A LoRA in .safetensors. Can be repeated."),
    "scheduler": Option(metavar="NAME", help="ddim, euler, unipc, ... or a class of diffusers. Default: the model's."),
    "flow_shift": Option(min=MIN_FLOW_SHIFT, max=MAX_FLOW_SHIFT, help="The scheduler's shift."),
    "device": Option(help="auto, cpu, cuda, cuda:1, npu, mps, ..."),
    "dtype": Option(help="auto, float32, float16 or bfloat16. auto is float32 on a CPU, else a half type."),
    "quantize": Option(metavar="fp8|int8", help="Run the blocks' linear layers in 8 bits."),
    "memory": Option(metavar="SIZE", help="The most to take on the device, such as 24GB. Default: what is free."),
    "offload": Option("--offload", help="Keep idle components in CPU memory, in place of the memory plan."),
    "vae_tiling": Option("--vae-tiling/--no-vae-tiling", help="Decode in tiles. Default: where the model needs it."),
}
_FLAG_TYPES = {"pipeline": str | None, "memory": str | None, "transformer": list[str] | None, "lora": list[str] | None}
_REQUEST_FLAGS = {
    "prompt": (str, Option(help="What to show. Optional for the demo, and with --image.")),
    "negative_prompt": (str, Option(help="What guidance steers away from.")),
    "image": (Path, Option(help="The input of an image-to-video or editing pipeline.")),
    "video": (Path, Option(help="The input of video-to-video or VACE: a video, or a folder of images.")),
    "seed": (
        list[int],
        Option(min=0, max=MAX_SEED, help="Picks the noise; repeat it for a batch. Default: 0."),
    ),
    "steps": (int, Option(min=1, max=MAX_STEPS, help="Denoising steps.")),
    "height": (int, Option(min=1, max=MAX_SIDE, help="In pixels.")),
    "width": (int, Option(min=1, max=MAX_SIDE, help="In pixels.")),
    "frames": (int, Option(min=1, max=MAX_FRAMES, help="The length of a video.")),
    "guidance": (float, Option(min=0, max=MAX_GUIDANCE, help="The guidance scale.")),
    "fps": (float, Option(min=1, max=240, help="Frames a second. Default: the model's, or 16.")),
    "arg": (list[str], Option(metavar="KEY=VALUE", help="Another argument of the pipeline's call. Can be repeated.")),
}


def with_pipeline_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared flags. Its first two parameters get a `ModelSpec`, and a `Request` for each seed."""
    kind = inspect.Parameter.KEYWORD_ONLY
    model = [
        field.replace(annotation=Annotated[_FLAG_TYPES.get(name, field.annotation), _MODEL_FLAGS[name]])
        for name, field in inspect.signature(ModelSpec).parameters.items()
    ]
    request = [
        inspect.Parameter(name, kind, default=None, annotation=Annotated[flag_type | None, option])
        for name, (flag_type, option) in _REQUEST_FLAGS.items()
    ]
    _, _, *own = inspect.signature(command).parameters.values()
    parameters = [parameter.replace(kind=kind) for parameter in (*model, *request, *own)]

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        spec = ModelSpec(**{name: given.pop(name) for name in _MODEL_FLAGS})
        requests = _requests({name: given.pop(name) for name in _REQUEST_FLAGS})
        command(spec, requests, **given)

    vars(gather)["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather


def _requests(given: dict[str, Any]) -> "list[Request]":
    from mindsd_kit.config.checked import BadKey
    from mindsd_kit.generation.request import Request

    seeds, arg = given.pop("seed") or [0], given.pop("arg") or ()
    if repeated := [seed for seed, count in Counter(seeds).items() if count > 1]:
        raise ArgumentError(f"--seed {repeated[0]} is given twice, and would make the same result twice; keep one")
    try:
        return [Request(**given, seed=seed, arg=arg) for seed in seeds]
    except BadKey as error:
        raise ArgumentError(f"{flag_of(str(error.path[0]))}: {error.problem}") from None
