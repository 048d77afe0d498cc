"""`mindsd generate`."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from mindsd_kit.cli import flags
from mindsd_kit.cli.console import print_result, say
from mindsd_kit.errors import ArgumentError

_FPS = 16


def generate(
    model: Annotated[str | None, Option(help="A hub id or a diffusers folder. Default: the built-in demo.")] = None,
    prompt: Annotated[str | None, Option(help="What to show. The demo has a default.")] = None,
    config: Annotated[str, Option(help="quality, balanced, fast, rainfusion, or a YAML file.")] = "balanced",
    output: Annotated[Path | None, Option(help="An .mp4, .gif or .png file. Default: mindsd-N.mp4 or .png.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")] = False,
    image: Annotated[Path | None, Option(help="The input of an image-to-video or editing pipeline.")] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="The same seed gives the same result.")] = 0,
    steps: Annotated[int | None, Option(min=1, max=10_000, help="Denoising steps.")] = None,
    height: Annotated[int | None, Option(min=1, max=16_384, help="In pixels.")] = None,
    width: Annotated[int | None, Option(min=1, max=16_384, help="In pixels.")] = None,
    frames: Annotated[int | None, Option(min=1, max=10_000, help="The length of a video.")] = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    offload: Annotated[bool, Option("--offload", help="Keep idle components in CPU memory.")] = False,
    vae_tiling: Annotated[bool, Option("--vae-tiling", help="Decode in tiles, which long videos need.")] = False,
    ulysses: Annotated[int | None, Option(min=1, help="Split the sequence over this many torchrun processes.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Make a video or an image with sparse attention. Steps and sizes default to the pipeline's own."""
    # Each check comes before the slow imports and loading that it does not need.
    from mindsd_kit.cli import media
    from mindsd_kit.config import load_config
    from mindsd_kit.demo.vocabulary import parse_prompt

    settings = load_config(config) if ulysses is None else load_config(config, ulysses=ulysses)
    media.check_output(output or media.unused_name(".mp4"), overwrite)
    picture = None if image is None else media.read_image(image)
    if model is None and prompt is not None:
        parse_prompt(prompt)

    with contextlib.redirect_stdout(sys.stderr):  # Libraries print, and standard output is the result's.
        from mindsd_kit.cli import devices, pipelines, ranks
        from mindsd_kit.patching import patch

        torch_device = devices.pick_device(device)
        torch_dtype = devices.pick_dtype(dtype, torch_device)
        if offload and torch_device.type == "cpu":
            raise ArgumentError("--offload frees an accelerator's memory, but the device is the CPU; leave it out")
        source = pipelines.Source.find(model)
        source.check_ulysses(settings.ulysses)
        arguments = source.call_arguments(
            prompt=prompt, image=picture, steps=steps, height=height, width=width, frames=frames
        )
        with ranks.own_device(torch_device) as torch_device:
            say(f"Loading {model or 'the demo model'} on {torch_device} in {torch_dtype}")
            pipeline = source.load(torch_device, torch_dtype, offload)
            if vae_tiling:
                pipelines.enable_vae_tiling(pipeline)
            with patch(pipeline, settings) as handle:
                started = time.perf_counter()
                result = pipelines.run(pipeline, arguments, seed)
                seconds = time.perf_counter() - started
    if not ranks.is_first():
        return

    output = output or media.unused_name(".mp4" if len(result) > 1 else ".png")
    media.write_frames(result, output, _FPS)
    count, rows, columns, _ = result.shape
    report = handle.report()
    print_result(
        f"Wrote {output}: {count} frame{'s' * (count > 1)} of {columns}×{rows}, made in {seconds:.1f} s\n{report}",
        {
            "output": str(output),
            "frames": count,
            "height": rows,
            "width": columns,
            "seed": seed,
            "device": str(torch_device),
            "dtype": str(torch_dtype).removeprefix("torch."),
            "seconds": seconds,
            "report": report.to_dict(),
        },
        as_json,
    )
