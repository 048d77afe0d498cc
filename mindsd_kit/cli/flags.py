"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

MAX_SEED = 2**63 - 1
MAX_STEPS = MAX_FRAMES = 10_000
MAX_SIDE = 16_384
MAX_GUIDANCE = 1000

Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, npu, mps, ...")]
Dtype = Annotated[str, Option(help="auto, float32, float16 or bfloat16. auto is float32 on a CPU, else a half type.")]
ConfigName = Annotated[str, Option(help="quality, balanced, fast, rainfusion, or a YAML file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output files that exist.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Prompts = Annotated[
    Path | None, Option(help="A file with one prompt a line, or JSON Lines. Other flags are each row's defaults.")
]


@dataclass(frozen=True)
class PipelineFlags:
    """Which pipeline to load, and how to call it. A command gets them all through `with_pipeline_flags`."""

    model: Annotated[str | None, Option(help="A hub id or a diffusers folder. Default: the built-in demo.")] = None
    pipeline: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Your function that returns a pipeline, instead of --model.")
    ] = None
    lora: Annotated[
        list[str] | None, Option(metavar="[transformer_2=]FILE", help="A LoRA in .safetensors. Can be repeated.")
    ] = None
    prompt: Annotated[str | None, Option(help="What to show. Optional for the demo, and with --image.")] = None
    negative_prompt: Annotated[str | None, Option(help="What guidance steers away from.")] = None
    image: Annotated[Path | None, Option(help="The input of an image-to-video or editing pipeline.")] = None
    seed: Annotated[int, Option(min=0, max=MAX_SEED, help="The same seed gives the same result.")] = 0
    steps: Annotated[int | None, Option(min=1, max=MAX_STEPS, help="Denoising steps.")] = None
    height: Annotated[int | None, Option(min=1, max=MAX_SIDE, help="In pixels.")] = None
    width: Annotated[int | None, Option(min=1, max=MAX_SIDE, help="In pixels.")] = None
    frames: Annotated[int | None, Option(min=1, max=MAX_FRAMES, help="The length of a video.")] = None
    guidance: Annotated[float | None, Option(min=0, max=MAX_GUIDANCE, help="The guidance scale.")] = None
    flow_shift: Annotated[float | None, Option(min=0.01, max=1000, help="The scheduler's shift.")] = None
    fps: Annotated[float | None, Option(min=1, max=240, help="Frames a second. Default: the pipeline's, or 16.")] = None
    arg: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Another argument of the pipeline's call. Can be repeated.")
    ] = None
    device: Device = "auto"
    dtype: Dtype = "auto"
    offload: Annotated[bool, Option("--offload", help="Keep idle components in CPU memory.")] = False
    vae_tiling: Annotated[bool, Option("--vae-tiling", help="Decode in tiles, which long videos need.")] = False


def with_pipeline_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command every field of `PipelineFlags` as a flag. Its first parameter receives them as one object."""
    shared = inspect.signature(PipelineFlags).parameters
    _, *own = inspect.signature(command).parameters.values()
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*shared.values(), *own)]

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        command(PipelineFlags(**{name: given.pop(name) for name in shared}), **given)

    vars(gather)["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
