"""`mindsd calibrate`."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mindsd_kit.cli import flags
from mindsd_kit.cli.console import facts_table, libraries_print_to_stderr, print_result
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.wording import table
from mindsd_kit.loading.spec import MAX_FRAMES, MAX_SIDE, MAX_STEPS, ModelSpec, flag_of

if TYPE_CHECKING:
    from mindsd_kit.evaluate.calibrate import Calibration

_LEGEND = """\
The times are of one self-attention call. Ours is `balanced`, when it makes a plan and when it reuses one.
A layer that needs more of the dense work than the break-even runs dense.
A preset's column is the speed-up to expect of attention alone over {steps} steps, before turbo's step cache.
`mindsd compare` measures a whole generation."""
_NOT_STORED = (
    "Some timings were not stored, because the machine was busy or the file cannot be written. Run this again."
)


def calibrate(
    model: Annotated[str | None, Option(help="A hub id or a diffusers folder. Only its configs are read.")] = None,
    height: Annotated[int | None, Option(min=1, max=MAX_SIDE, help="With --model. Default: the model's.")] = None,
    width: Annotated[int | None, Option(min=1, max=MAX_SIDE, help="With --model.")] = None,
    frames: Annotated[int | None, Option(min=1, max=MAX_FRAMES, help="With --model.")] = None,
    tokens: Annotated[
        list[int] | None, Option(min=1024, max=2**20, help="A length to time, instead of --model. Can be repeated.")
    ] = None,
    heads: Annotated[int | None, Option(min=1, max=256, help="With --tokens. Default: 12.")] = None,
    head_size: Annotated[int | None, Option(min=1, max=256, help="With --tokens. Default: 128.")] = None,
    steps: Annotated[
        int | None, Option(min=1, max=MAX_STEPS, help="For the expected speed-ups. Default: the model's, or 50.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:1, npu, ...")] = "auto",
    dtype: Annotated[str, Option(help="auto, float32, float16 or bfloat16.")] = "auto",
    as_json: flags.Json = False,
) -> None:
    """Time dense and sparse attention on this device, and keep the result for later runs to decide by."""
    if model is not None and tokens:
        raise ArgumentError("--model and --tokens both give the size to time; keep one")
    _need("model", model, height=height, width=width, frames=frames)
    _need("tokens", tokens, heads=heads, head_size=head_size)

    import torch

    from mindsd_kit.evaluate import calibrate as calibrating
    from mindsd_kit.evaluate.environment import environment
    from mindsd_kit.kernels import first_use, profile
    from mindsd_kit.loading import devices
    from mindsd_kit.loading.resolve import resolve

    place = devices.pick_device(device)
    kind = devices.pick_dtype(dtype, place)
    sizes = [calibrating.CallSize("", each, heads or 12, head_size or 128) for each in dict.fromkeys(tokens or ())]
    if model is None and not tokens:  # What this run does not meet may be just as stale, and is timed when it is met.
        with contextlib.suppress(OSError):
            profile.ProfileFile(place).path.unlink()
    with libraries_print_to_stderr(), devices.out_of_memory_explained("free the device, or time a smaller size"):
        if model is not None:
            resolved = resolve(ModelSpec(model, device=device, dtype=dtype))
            sizes = calibrating.sizes_of(resolved, {"height": height, "width": width, "num_frames": frames})
            kind, steps = resolved.dtypes.get("transformer", resolved.dtypes["default"]), steps or resolved.recipe.steps
        steps = steps or 50
        with torch.no_grad(), profile.calibrating():
            results = [
                calibrating.calibrate(size, place, kind, steps) for size in sizes or calibrating.usual_sizes(place)
            ]

    file, is_stored = profile.ProfileFile(place), profile.is_all_stored(place)
    facts = {**environment([place]), "dtype": str(kind).removeprefix("torch."), "profile": str(file.path)}
    data = {
        "environment": facts,
        "steps": steps,
        "sizes": [{**dataclasses.asdict(result), "size": result.size._asdict()} for result in results],
        "stored": is_stored,
        "kernel_faults": first_use.faults(),
        "profile": file.read().model_dump(),
    }
    heading = (
        "",
        "tokens × heads",
        results[0].dense_path,
        "ours anew",
        "ours reused",
        "break-even",
        *calibrating.PRESETS,
    )
    parts = [facts_table(facts), table([heading, *map(_row, results)]), _LEGEND.format(steps=steps)]
    print_result("\n\n".join([*parts, *[_NOT_STORED] * (not is_stored)]), data, as_json)


def _need(flag: str, value: object, **others: object) -> None:
    for name, other in others.items():
        if other is not None and not value:
            raise ArgumentError(f"{flag_of(name)} needs {flag_of(flag)}; add that, or leave it out")


def _row(result: "Calibration") -> tuple[str, ...]:
    size, break_even = result.size, result.presets["balanced"].break_even_work
    seconds = result.dense_seconds, result.anew_seconds, result.kept_seconds
    return (
        size.name,
        f"{size.tokens:,} × {size.heads} of {size.head_size}" + ", padded" * size.is_padded,
        *("too short" if each is None else f"{1000 * each:,.1f} ms" for each in seconds),
        "" if break_even is None else f"{min(break_even, 1):.0%}",
        *(
            f"{each.speed_up:.2f}×" + " dense" * (not each.is_sparse) + " 8-bit" * (each.precision == "8bit")
            for each in result.presets.values()
        ),
    )
