"""`mindsd plan`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mindsd_kit.cli import flags
from mindsd_kit.cli.console import libraries_print_to_stderr, print_result
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.wording import table
from mindsd_kit.loading.spec import ModelSpec

if TYPE_CHECKING:
    from mindsd_kit.generation.request import Request
    from mindsd_kit.loading.memory.plan import Plan

_COLUMNS = {
    "Weights": "bytes",
    "On device": "device_bytes",
    "On host": "host_bytes",
    "On disk": "disk_bytes",
    "Activations": "activation_bytes",
}


@flags.with_pipeline_flags
def plan(
    spec: ModelSpec,
    requests: "list[Request]",
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The host's memory, such as 64GB. Default: what is free here.")
    ] = None,
    config: flags.ConfigName = "balanced",
    ulysses: Annotated[int | None, Option(min=1, help="Plan for a sequence split over this many devices.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Show where a model's weights would lie, and the memory that each stage takes. No weight is downloaded.

    With --memory, the card need not be in this machine. Exits with 1 if nothing fits.
    """
    from mindsd_kit.config import load_config

    settings = load_config(config, **({"ulysses": ulysses} if ulysses else {}))
    if spec.offload:
        raise ArgumentError("--offload takes the place of a plan; leave it out")

    with libraries_print_to_stderr():
        from mindsd_kit.generation.calls import Caller
        from mindsd_kit.loading import planning
        from mindsd_kit.loading.memory.workload import Workload

        resolved, hardware = planning.resolve_for_plan(spec, settings, host_memory)
        request = requests[0]
        caller = Caller(resolved, resolved.pipeline_class(request.image is not None, request.video is not None))
        workload = caller.workload(caller.outline(request))
        planner = planning.planner_for_spec(resolved, hardware, settings, resolved.loras)
        if planning.gains_by_sharding(resolved, planner, workload):
            planner.config = load_config(settings, shard_weights=True)
        planning.shrink_text_encoders(resolved, planner, workload)
        found = planner.full_plan(workload)
        fix = None if found.fits else planner.least_change(workload)

    title = f"{resolved.recipe.name or resolved.checkpoint.label} at {workload}, on {hardware.device.type}"
    verdict = "It fits." if fix is None else f"It does not fit; {fix}."
    size = {side: getattr(workload, side) for side in Workload._fields[:3]}
    text = "\n\n".join([title, *_tables(found), *found.notes, verdict])
    print_result(text, {**found.to_dict(), **size, "fix": fix}, as_json)
    if not found.fits:
        raise Exit(1)


def _tables(found: "Plan") -> list[str]:
    from mindsd_kit.loading.memory.hardware import format_bytes

    hardware, components = found.hardware, [["Component", *_COLUMNS, "Placement"]]
    for name, facts in found.to_dict()["components"].items():
        amounts = (format_bytes(facts[key]) if facts[key] else "-" for key in _COLUMNS.values())
        components.append([name, *amounts, found.describe(name) + ", in tiles" * (found.tiles and name == "vae")])
    peaks = [(stage, peak, hardware.memory) for stage, peak in found.stage_peaks().items()]
    peaks += [] if hardware.is_cpu else [("on the host", found.host_bytes, hardware.host_memory)]
    stages = [[name, format_bytes(peak), format_bytes(limit)] for name, peak, limit in peaks]
    return [table(components), table([["Stage", "Peak", "Limit"], *stages])]
