"""`mindsd compare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mindsd_kit.cli import flags, measuring
from mindsd_kit.cli.console import libraries_print_to_stderr, print_result, say


@flags.with_pipeline_flags
def compare(
    shared: flags.PipelineFlags,
    config: Annotated[str, Option(help="quality, balanced, fast, rainfusion, or a YAML file.")] = "balanced",
    output: Annotated[Path | None, Option(help="The page to write. Default: mindsd-N.html.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Run dense and patched from the same seed, print speed and fidelity, and write one HTML page."""
    from mindsd_kit.cli import media
    from mindsd_kit.cli.jobs import read_jobs
    from mindsd_kit.config import load_config

    settings = load_config(config)
    measuring.check_output(output or media.unused_name(".html"), (".html", ".htm"), overwrite)
    [job] = read_jobs(shared)

    with libraries_print_to_stderr():
        from mindsd_kit.cli.pipelines import Source
        from mindsd_kit.measure.compare.comparing import run_comparison
        from mindsd_kit.measure.runner import refuse_ulysses

        refuse_ulysses(settings)
        source = Source(shared, [job])
        arguments = {**source.call_arguments(job), "seed": job.seed}
        result = run_comparison(measuring.load_runner(source), settings, arguments, say)

    output = output or media.unused_name(".html")
    result.save(output, fps=source.fps, overwrite=overwrite)
    print_result(f"{result}\n\nWrote {output}", {"output": str(output), **result.to_dict()}, as_json)
