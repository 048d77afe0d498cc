"""`mindsd generate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from mindsd_kit.cli import flags, outputs
from mindsd_kit.cli.console import libraries_print_to_stderr, print_result, say
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.wording import counted
from mindsd_kit.generation.io.output_files import staging
from mindsd_kit.loading.options import PipelineOptions

if TYPE_CHECKING:
    from mindsd_kit.config import Config
    from mindsd_kit.generation.batch.folder import BatchFolder

_MAX_FAILURES_SHOWN = 10


@flags.with_pipeline_flags
def generate(
    shared: PipelineOptions,
    prompts: flags.Prompts = None,
    config: flags.ConfigName = "balanced",
    output: Annotated[
        Path | None,
        Option(
            help="An .mp4, .gif, .webp, .png or .jpg file; with --prompts, a folder. Default: mindsd-N.mp4 or .png."
        ),
    ] = None,
    video_quality: Annotated[
        int | None, Option(min=1, max=10, help="Of .mp4, .webp and .jpg files. Lower is smaller. Default: 8.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="With --prompts, skip the rows that are finished.")] = False,
    overwrite: flags.Overwrite = False,
    ulysses: Annotated[int | None, Option(min=1, help="Split the sequence over this many torchrun processes.")] = None,
    guidance_parallel: Annotated[
        bool, Option("--guidance-parallel", help="Under torchrun, give each guidance branch its own processes.")
    ] = False,
    compiled: flags.Compile = False,
    as_json: flags.Json = False,
) -> None:
    """Make videos or images with sparse attention. Settings default to what the model's makers recommend.

    With --prompts, exits with 1 if a row failed.
    """
    # Each check comes before the slow imports and loading that it does not need.
    from mindsd_kit.config import load_config
    from mindsd_kit.generation.batch.folder import BatchFolder

    overrides = {"ulysses": ulysses, "guidance_parallel": guidance_parallel, "compile": compiled}
    settings = load_config(config, **{key: value for key, value in overrides.items() if value})
    if prompts is None and resume:
        raise ArgumentError("--resume goes on with a batch; add --prompts FILE, or leave it out")
    if prompts is None:
        _generate_one(shared, settings, output, video_quality, overwrite, as_json)
    elif output is None:
        raise ArgumentError(f"--prompts {prompts} needs a folder for its results; add --output out/")
    else:
        folder = BatchFolder(output, resume, overwrite, video_quality)
        _generate_rows(shared, settings, config, prompts, folder, as_json)


def _generate_one(
    shared: PipelineOptions, config: "Config", output: Path | None, quality: int | None, overwrite: bool, as_json: bool
) -> None:
    from mindsd_kit.generation.io import encoding
    from mindsd_kit.generation.job import read_jobs

    outputs.check(output, encoding.SUFFIXES, overwrite)
    [job] = read_jobs(shared)
    with libraries_print_to_stderr():
        from mindsd_kit.generation import running
        from mindsd_kit.generation.source import Source
        from mindsd_kit.loading import ranks

        source = Source(shared, [job], config)
        running.check_formats(source, [job], [output.suffix if output else ""], quality)
        # This reads the pictures and videos, so that a fault in them is known before the download.
        say(_settings_line(source.call(job).settings))
        clip, details, report = running.generate_alone(source, config, job)
    if not ranks.is_first():
        return

    output = output or outputs.unused_name(clip.default_suffix())
    with staging(output, overwrite) as staged:
        encoding.encode(clip, staged, output.suffix.lower(), quality)
    size = f"{counted(len(clip.frames), 'frame')} of {details['width']}×{details['height']}"
    lines = [f"Wrote {output}: {size}, made in {details['seconds']:.1f} s", _settings_line(details["settings"]), report]
    print_result("\n".join(map(str, lines)), {"output": str(output), **details}, as_json)


def _settings_line(settings: dict[str, Any]) -> str:
    values = {name: f"{x:g}" if isinstance(x, float) else x for name, x in settings.items() if x is not None}
    recipe = f" for {values.pop('recipe')}" if "recipe" in values else ""
    return f"Settings{recipe}: " + (", ".join(f"{name} {x}" for name, x in values.items()) or "the pipeline's own")


def _generate_rows(
    shared: PipelineOptions, settings: "Config", config: str, prompts: Path, folder: "BatchFolder", as_json: bool
) -> None:
    from mindsd_kit.generation.batch import results
    from mindsd_kit.generation.job import read_jobs

    jobs = read_jobs(shared, prompts)
    folder.check()
    with libraries_print_to_stderr():
        from mindsd_kit.cli.progress import Progress
        from mindsd_kit.generation.batch import runner
        from mindsd_kit.generation.source import Source
        from mindsd_kit.loading import ranks

        source = Source(shared, jobs, settings)
        rows = runner.rows_of(source, jobs, config, folder)
        with ranks.shut_down_after():
            outcome = runner.run(source, settings, rows, folder, Progress)
    if outcome is None:
        return

    records, skipped = outcome
    failed = [record for record in records if record["status"] == results.FAILED]
    made = len(records) - skipped - len(failed)
    lines = [f"{made} generated, {skipped} finished before, {len(failed)} failed. Results: {folder.results_file}"]
    used = dict.fromkeys(_settings_line(record["settings"]) for record in records if "settings" in record)
    lines += list(used)[:1] + [f"and {len(used) - 1} other settings, which the results list"] * (len(used) > 1)
    lines += [f"{prompts}:{record['line']}: {record['error']}" for record in failed[:_MAX_FAILURES_SHOWN]]
    if failed:
        lines.append("Run the command with --resume to try the failed rows again.")
    counts = {"rows": len(records), "generated": made, "skipped": skipped, "failed": len(failed)}
    print_result("\n".join(lines), {"output": str(folder.path), "results": str(folder.results_file), **counts}, as_json)
    if failed:
        raise Exit(1)
