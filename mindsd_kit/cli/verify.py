"""`mindsd verify`."""

import dataclasses
from typing import Annotated

from typer import Exit, Option

from mindsd_kit.cli import flags
from mindsd_kit.cli.console import facts_table, print_result
from mindsd_kit.evaluate.wording import table


def verify(
    device: Annotated[str, Option(help="auto checks the CPU and the accelerator. Or name one.")] = "auto",
    as_json: flags.Json = False,
) -> None:
    """Check every usable back end against float64. Exits with 1 on a failure; attach --json to a bug report."""
    import torch

    from mindsd_kit.cli.progress import Progress
    from mindsd_kit.evaluate.environment import environment
    from mindsd_kit.evaluate.verify import find_targets, jobs, run_case
    from mindsd_kit.kernels import first_use
    from mindsd_kit.loading.devices import pick_device

    devices = list(dict.fromkeys([pick_device(device), *[torch.device("cpu")] * (device.lower() == "auto")]))
    facts, targets = environment(devices), find_targets(devices)
    work, rows = list(jobs(targets)), []
    with Progress(len(work), rank=None) as advance:
        for job in work:
            rows.append(row := run_case(*job))
            advance(f"{row.verdict}, {row.operator} on {row.backend} in {row.dtype}")
    faults = first_use.faults()  # `auto` steps round these, so its rows pass, but they are failures.
    passed, skipped = (sum(row.verdict == verdict for row in rows) for verdict in ("pass", "skip"))
    failed = len(rows) - passed - skipped + len(faults)

    def number(error: float | None) -> str:
        return "" if error is None else f"{error:.1e}"

    vendor_column = "against npu_fusion_attention" * any(row.vendor_error is not None for row in rows)
    lines = [("back end", "device", "operator", "dtype", "layout", "error", vendor_column, "verdict")]
    for row in rows:
        errors = number(row.error), number(row.vendor_error)
        lines.append(
            (row.backend, row.device, row.operator, row.dtype, row.layout, *errors, f"{row.verdict} {row.detail}")
        )
    usable = [(t.backend, f"not usable: {t.why_not}" if t.why_not else f"usable on {t.device}") for t in targets]
    summary = f"{passed} passed, {failed} failed, {skipped} skipped"
    data = {
        "environment": facts,
        "backends": [{"name": t.backend, "device": t.device and str(t.device), "why_not": t.why_not} for t in targets],
        "cases": [dataclasses.asdict(row) for row in rows],
        "kernel_faults": faults,
        "passed": not failed,
    }
    print_result("\n\n".join([facts_table(facts), table(usable), table(lines), *faults, summary]), data, as_json)
    if failed:
        raise Exit(1)
