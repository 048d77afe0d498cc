"""`mindsd bench`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mindsd_kit.cli import flags
from mindsd_kit.cli.console import facts_table, print_result, say, table
from mindsd_kit.errors import ArgumentError, brief, suggest

if TYPE_CHECKING:
    from mindsd_kit.measure.timing import Case


def bench(
    only: Annotated[
        list[str] | None, Option(help="sparse, precision, relpos, roll, fused, overhead or presets.")
    ] = None,
    tokens: Annotated[
        int | None, Option(min=128, max=131_072, help="Default: 8192 on a CPU, else 32760 and 75600.")
    ] = None,
    repeats: Annotated[int, Option(min=1, max=1000, help="The fewest timed runs of each contender.")] = 9,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    as_json: flags.Json = False,
) -> None:
    """Check the operators, and time them beside their peers. Exits with 1 if a result is wrong."""
    import torch

    from mindsd_kit.cli import devices
    from mindsd_kit.measure.bench import DEFAULT_SUITES, SUITES
    from mindsd_kit.measure.environment import environment
    from mindsd_kit.measure.timing import Setup

    for name in only or ():
        if name not in SUITES:
            raise ArgumentError(f"--only {brief(name)} is not a suite; {suggest(name, SUITES)}")
    torch_device = devices.pick_device(device)
    setup = Setup(torch_device, devices.pick_dtype(dtype, torch_device), tokens, repeats)
    facts = environment([torch_device])
    cases: list[Case] = []
    with torch.no_grad():
        for name in only or DEFAULT_SUITES:
            say(f"Running {name}")
            cases += SUITES[name](setup)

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
