"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mindsd_kit.loading.options import MAX_FRAMES, MAX_GUIDANCE, MAX_SEED, MAX_SIDE, MAX_STEPS, PipelineOptions

ConfigName = Annotated[str, Option(help="turbo, quality, balanced, fast, rainfusion, dense, or a YAML file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output files that exist.")]
Compile = Annotated[bool, Option("--compile", help="Compile the model's blocks. The first step is slow.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Prompts = Annotated[
    Path | None, Option(help="A file with one prompt a line, a CSV table or JSON. Other flags are each row's defaults.")
]


_PIPELINE_FLAGS = {
    "model": Option(help="A hub id or a diffusers folder. Default: the built-in demo."),
    "pipeline": Option(metavar="MODULE:FUNCTION", help="Your function that returns a pipeline, instead of --model."),
    "transformer": Option(metavar="[transformer_2=]FILE", help="A GGUF or safetensors file, in place of the model's."),
    "lora": Option(metavar="[transformer_2=]FILE[:STRENGTH]", help="A LoRA in .safetensors. Can be repeated."),
    "prompt": Option(help="What to show. Optional for the demo, and with --image."),
    "negative_prompt": Option(help="What guidance steers away from."),
    "image": Option(help="The input of an image-to-video or editing pipeline."),
    "video": Option(help="The input of video-to-video or VACE: a video, or a folder of pictures."),
    "seed": Option(min=0, max=MAX_SEED, help="The same seed gives the same result."),
    "steps": Option(min=1, max=MAX_STEPS, help="Denoising steps."),
    "height": Option(min=1, max=MAX_SIDE, help="In pixels."),
    "width": Option(min=1, max=MAX_SIDE, help="In pixels."),
    "frames": Option(min=1, max=MAX_FRAMES, help="The length of a video."),
    "guidance": Option(min=0, max=MAX_GUIDANCE, help="The guidance scale."),
    "flow_shift": Option(min=0.01, max=1000, help="The scheduler's shift."),
    "fps": Option(min=1, max=240, help="Frames a second. Default: the model's, or 16."),
    "arg": Option(metavar="KEY=VALUE", help="Another argument of the pipeline's call. Can be repeated."),
    "device": Option(help="auto, cpu, cuda, cuda:1, npu, mps, ..."),
    "dtype": Option(help="auto, float32, float16 or bfloat16. auto is float32 on a CPU, else a half type."),
    "quantize": Option(metavar="fp8|int8", help="Run the blocks' linear layers in 8 bits. Needs torchao."),
    "offload": Option("--offload", help="Keep idle components in CPU memory."),
    "vae_tiling": Option("--vae-tiling/--no-vae-tiling", help="Decode in tiles. Default: where the model needs it."),
}


def with_pipeline_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command every field of `PipelineOptions` as a flag. Its first parameter receives them as one object."""
    shared = {
        name: field.replace(annotation=Annotated[field.annotation, _PIPELINE_FLAGS[name]])
        for name, field in inspect.signature(PipelineOptions).parameters.items()
    }
    _, *own = inspect.signature(command).parameters.values()
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*shared.values(), *own)]

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        command(PipelineOptions(**{name: given.pop(name) for name in shared}), **given)

    vars(gather)["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
