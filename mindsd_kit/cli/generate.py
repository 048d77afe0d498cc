"""`mindsd generate`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from mindsd_kit.cli import flags, outputs
from mindsd_kit.cli.console import libraries_print_to_stderr, print_result, say
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.wording import counted
from mindsd_kit.loading.spec import ModelSpec

if TYPE_CHECKING:
    from mindsd_kit.generation.batch.folder import BatchFolder
    from mindsd_kit.generation.request import Request
    from mindsd_kit.generation.session import Session

_MAX_FAILURES_SHOWN = 10
_Opener = Callable[[], contextlib.AbstractContextManager["Session"]]


@flags.with_pipeline_flags
def generate(
    spec: ModelSpec,
    requests: "list[Request]",
    prompts: flags.Prompts = None,
    config: flags.ConfigName = None,
    output: Annotated[
        Path | None,
        Option(help="An .mp4, .gif, .webp, .png or .jpg file; for a batch, a folder. Default: mindsd-N.mp4 or .png."),
    ] = None,
    video_quality: Annotated[
        int | None, Option(min=1, max=10, help="Of .mp4, .webp and .jpg files. Lower is smaller. Default: 8.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="In a batch, skip the rows that are finished.")] = False,
    overwrite: flags.Overwrite = False,
    ulysses: Annotated[int | None, Option(min=1, help="Split the sequence over this many torchrun processes.")] = None,
    guidance_parallel: Annotated[
        bool, Option("--guidance-parallel", help="Under torchrun, give each guidance branch its own processes.")
    ] = False,
    shard_weights: Annotated[
        bool, Option("--shard-weights", help="Under torchrun, let each process hold only a share of the weights.")
    ] = False,
    compiled: flags.Compile = False,
    as_json: flags.Json = False,
) -> None:
    """Make videos or images. Settings default to what the model's makers recommend.

    With --prompts or a repeated --seed, it runs a batch, and exits with 1 if a row failed.
    """
    # Each check comes before the slow imports and loading that it does not need.
    from mindsd_kit.config.loading import DEFAULT_PRESET, load_config
    from mindsd_kit.generation.batch.folder import BatchFolder
    from mindsd_kit.generation.rows import read_requests

    overrides = {
        "ulysses": ulysses,
        "guidance_parallel": guidance_parallel,
        "shard_weights": shard_weights,
        "compile": compiled,
    }
    overrides = {key: value for key, value in overrides.items() if value}
    load_config(config, **overrides)
    opened = functools.partial(_opened, spec, config, overrides)
    is_batch = prompts is not None or len(requests) > 1
    if resume and not is_batch:
        raise ArgumentError("--resume goes on with a batch; add --prompts FILE, or leave it out")
    if not is_batch:
        _generate_one(opened, requests, output, video_quality, overwrite, as_json)
        return
    if output is None and (prompts is not None or resume):
        raise ArgumentError("this batch needs a folder for its results; add --output out/")
    folder = BatchFolder(output or outputs.unused_name(""), resume, overwrite, video_quality)
    _generate_rows(opened, read_requests(requests, prompts), config or DEFAULT_PRESET, folder, as_json)


@contextlib.contextmanager
def _opened(spec: ModelSpec, config: str | None, overrides: dict[str, Any]) -> "Iterator[Session]":
    with libraries_print_to_stderr():
        from mindsd_kit.generation.session import Session
        from mindsd_kit.loading import ranks

        with ranks.shut_down_after(), Session(spec, config, **overrides) as session:
            yield session


def _generate_one(
    opened: _Opener, requests: "list[Request]", output: Path | None, quality: int | None, overwrite: bool, as_json: bool
) -> None:
    from mindsd_kit.generation.io import encoding
    from mindsd_kit.generation.rows import read_requests

    outputs.check(output, encoding.SUFFIXES, overwrite)
    [request] = read_requests(requests)

    def write(clip: encoding.Clip) -> None:
        nonlocal output
        output = output or outputs.unused_name(clip.default_suffix())
        write_file(clip, output, overwrite, quality)

    with opened() as session:
        from mindsd_kit.generation.result import write_file
        from mindsd_kit.loading import ranks

        ranks.check_all_share_one(session.config)
        session.check([request])
        session.check_formats([request], [output.suffix if output else ""], quality)
        say(_settings_line(session.prepare(request).settings))
        result = session.generate(request, output=write)
    if not ranks.is_first():
        return

    details = result.to_dict()
    size = f"{counted(details['frames'], 'frame')} of {details['width']}×{details['height']}"
    lines = [f"Wrote {output}: {size}, made in {result.seconds:.1f} s", _settings_line(result.settings), result.report]
    print_result("\n".join(map(str, lines)), {"output": str(output), **details}, as_json)


def _settings_line(settings: dict[str, Any]) -> str:
    values = {name: f"{x:g}" if isinstance(x, float) else x for name, x in settings.items() if x is not None}
    recipe = f" for {values.pop('recipe')}" if "recipe" in values else ""
    return f"Settings{recipe}: " + (", ".join(f"{name} {x}" for name, x in values.items()) or "the pipeline's own")


def _generate_rows(
    opened: _Opener, requests: "list[Request]", config: str, folder: "BatchFolder", as_json: bool
) -> None:
    folder.check()
    with opened() as session:
        from mindsd_kit.cli.progress import Progress
        from mindsd_kit.generation.batch import results, runner

        outcome = runner.run(session, runner.rows_of(session, requests, config, folder), folder, Progress)
    if outcome is None:
        return

    records, skipped = outcome
    failed = [record for record in records if record["status"] == results.FAILED]
    made = len(records) - skipped - len(failed)
    lines = [f"{made} generated, {skipped} finished before, {len(failed)} failed. Results: {folder.results_file}"]
    used = dict.fromkeys(_settings_line(record["settings"]) for record in records if "settings" in record)
    lines += list(used)[:1] + [f"and {len(used) - 1} other settings, which the results list"] * (len(used) > 1)
    for record in failed[:_MAX_FAILURES_SHOWN]:
        request = requests[record["row"] - 1]
        lines.append(f"{f'{request.file}:{request.line}' if request.file else request.label}: {record['error']}")
    if failed:
        lines.append("Run the command with --resume to try the failed rows again.")
    counts = {"rows": len(records), "generated": made, "skipped": skipped, "failed": len(failed)}
    print_result("\n".join(lines), {"output": str(folder.path), "results": str(folder.results_file), **counts}, as_json)
    if failed:
        raise Exit(1)
