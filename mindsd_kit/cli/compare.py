"""`mindsd compare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mindsd_kit.cli import flags, outputs
from mindsd_kit.cli.console import libraries_print_to_stderr, print_result, say
from mindsd_kit.loading.options import PipelineOptions


@flags.with_pipeline_flags
def compare(
    shared: PipelineOptions,
    config: Annotated[
        list[str] | None, Option(help="A preset or a YAML file. Repeat it for up to 8 on one page. Default: balanced.")
    ] = None,
    output: Annotated[Path | None, Option(help="The page to write. Default: mindsd-N.html.")] = None,
    overwrite: flags.Overwrite = False,
    compiled: flags.Compile = False,
    as_json: flags.Json = False,
) -> None:
    """Run dense and patched from the same seed, print speed and fidelity, and write one HTML page."""
    from mindsd_kit.config import load_config
    from mindsd_kit.generation.job import read_jobs

    for each in config or ():  # before the slow imports
        load_config(each)
    outputs.check(output, (".html", ".htm"), overwrite)
    [job] = read_jobs(shared)

    with libraries_print_to_stderr():
        from mindsd_kit.cli.loading import load_runner
        from mindsd_kit.evaluate.compare.comparing import named_configs, run_comparison
        from mindsd_kit.generation.source import Source
        from mindsd_kit.loading.checks import check_patch

        configs = named_configs(config or ["balanced"])
        if compiled:
            configs = {name: load_config(each, compile=True) for name, each in configs.items()}
        source = Source(shared, [job])
        for each_config in configs.values():
            check_patch(source.checkpoint, each_config, source.device)
        arguments, settings = source.call(job)
        results = run_comparison(load_runner(source), configs, {**arguments, "seed": job.seed}, say)

    result = results if results[1:] else results[0]
    output = output or outputs.unused_name(".html")
    fps = min(max(settings.get("fps", source.fps), 1), 240)  # An input video may have any rate.
    result.save(output, fps=fps, overwrite=overwrite)
    print_result(f"{result}\n\nWrote {output}", {"output": str(output), **result.to_dict()}, as_json)
