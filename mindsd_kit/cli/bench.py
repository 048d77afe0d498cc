"""`mindsd bench`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mindsd_kit.cli import flags
from mindsd_kit.cli.console import facts_table, print_result, say
from mindsd_kit.errors import ArgumentError, brief, suggest
from mindsd_kit.evaluate.wording import table
from mindsd_kit.loading.spec import ModelSpec

if TYPE_CHECKING:
    from mindsd_kit.evaluate.timing import Case
    from mindsd_kit.generation.request import Request


@flags.with_pipeline_flags
def bench(
    spec: ModelSpec,
    requests: "list[Request]",
    only: Annotated[
        list[str] | None,
        Option(
            help="sparse, full, half, precision, relpos, roll, fused, overhead. Slow: adaptive, block, model, scale. "
            "With --quality: methods, limits, 8bit, generations."
        ),
    ] = None,
    tokens: Annotated[
        int | None, Option(min=128, max=131_072, help="Default: each suite's own, such as 8192 for sparse on a CPU.")
    ] = None,
    repeats: Annotated[
        int | None, Option(min=1, max=1000, help="The fewest timed runs of each contender. Default: 9, or 3 if slow.")
    ] = None,
    quality: Annotated[
        bool, Option("--quality", help="Instead, measure each method's error against its time, on the demo or --model.")
    ] = False,
    output: Annotated[Path | None, Option(help="With --quality: also draw a plot into this file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the plot if it exists.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Check the operators, and time them beside their peers. Exits with 1 if a result is wrong."""
    if quality:
        from mindsd_kit.cli.bench_quality import bench_quality

        _refuse({"tokens": tokens}, "is not for --quality; leave one of them out")
        bench_quality(spec, requests, only or (), repeats, output, overwrite, as_json)
        return
    defaults = ModelSpec(device=spec.device, dtype=spec.dtype)
    changed = {name: value != getattr(defaults, name) for name, value in vars(spec).items()}
    changed |= {name: True for request in requests for name in request.model_dump(exclude_defaults=True)}
    _refuse({**changed, "output": output, "overwrite": overwrite}, "needs --quality; add that")
    _bench_speed(spec.device, spec.dtype, only, tokens, repeats, as_json)


def _refuse(given: dict[str, object], problem: str) -> None:
    for name, value in given.items():
        if value:
            raise ArgumentError(f"--{name.replace('_', '-')} {problem}")


def _bench_speed(
    device: str, dtype: str, only: list[str] | None, tokens: int | None, repeats: int | None, as_json: bool
) -> None:
    import torch

    from mindsd_kit.evaluate.bench.suites import DEFAULT_SUITES, SUITES
    from mindsd_kit.evaluate.environment import environment
    from mindsd_kit.evaluate.timing import BenchSetup
    from mindsd_kit.loading import devices

    for name in only or ():
        if name not in SUITES:
            raise ArgumentError(f"--only {brief(name)} is not a suite; {suggest(name, SUITES)}")
    torch_device = devices.pick_device(device)
    torch_dtype = devices.pick_dtype(dtype, torch_device)
    facts = environment([torch_device])
    cases: list[Case] = []
    with torch.no_grad():
        for name in only or DEFAULT_SUITES:
            say(f"Running {name}")
            cases += SUITES[name](
                BenchSetup(torch_device, torch_dtype, tokens, repeats or (9 if name in DEFAULT_SUITES else 3))
            )

    heading = facts_table(facts)
    data = {"environment": facts, "cases": [dataclasses.asdict(case) for case in cases]}
    print_result("\n\n".join([heading, *map(_describe, cases)]), data, as_json)
    if not all(case.passed for case in cases):
        raise Exit(1)


def _describe(case: "Case") -> str:
    rows = [
        (
            f"  {entry.name}",
            "" if entry.seconds is None else f"{entry.seconds * 1000:9.2f} ms",
            "" if entry.speed_up is None else f"{entry.speed_up:.2f}×",
            "" if entry.error is None else f"error {entry.error:.1e}",
            "" if entry.peak_bytes is None else f"peak {entry.peak_bytes / 1e6:.0f} MB",
            entry.note,
        )
        for entry in case.entries
    ]
    return f"{case.title}\n{table(rows)}"
