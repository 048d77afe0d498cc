"""`mindsd generate`."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from mindsd_kit.cli import flags
from mindsd_kit.cli.console import print_result


@flags.with_pipeline_flags
def generate(
    shared: flags.PipelineFlags,
    config: Annotated[str, Option(help="quality, balanced, fast, rainfusion, or a YAML file.")] = "balanced",
    output: Annotated[Path | None, Option(help="An .mp4, .gif or .png file. Default: mindsd-N.mp4 or .png.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")] = False,
    ulysses: Annotated[int | None, Option(min=1, help="Split the sequence over this many torchrun processes.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Make a video or an image with sparse attention. Steps and sizes default to the pipeline's own."""
    # Each check comes before the slow imports and loading that it does not need.
    from mindsd_kit.cli import media
    from mindsd_kit.cli.jobs import read_jobs
    from mindsd_kit.config import load_config

    settings = load_config(config) if ulysses is None else load_config(config, ulysses=ulysses)
    media.check_output(output or media.unused_name(".mp4"), overwrite)
    [job] = read_jobs(shared)

    with contextlib.redirect_stdout(sys.stderr):  # Libraries print, and standard output is the result's.
        from mindsd_kit.cli import ranks, running
        from mindsd_kit.cli.pipelines import Source
        from mindsd_kit.patching import patch
        from mindsd_kit.patching.ulysses import check_processes

        source = Source(shared, [job], settings.ulysses)
        check_processes(settings.ulysses)
        pipeline = source.load()
        with ranks.shut_down_after(), patch(pipeline, settings) as handle:
            started = time.perf_counter()
            result = running.run(pipeline, source.call_arguments(job), job.seed)
            seconds = time.perf_counter() - started
    if not ranks.is_first():
        return

    output = output or media.unused_name(".mp4" if len(result) > 1 else ".png")
    media.write_frames(result, output, source.fps)
    count, rows, columns, _ = result.shape
    report = handle.report()
    print_result(
        f"Wrote {output}: {count} frame{'s' * (count > 1)} of {columns}×{rows}, made in {seconds:.1f} s\n{report}",
        {
            "output": str(output),
            "frames": count,
            "height": rows,
            "width": columns,
            "seed": job.seed,
            "device": str(source.device),
            "dtype": str(source.dtype).removeprefix("torch."),
            "seconds": seconds,
            "report": report.to_dict(),
        },
        as_json,
    )
