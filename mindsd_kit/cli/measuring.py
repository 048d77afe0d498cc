"""What `compare` and `tune` share."""

from pathlib import Path
from typing import TYPE_CHECKING

from mindsd_kit.errors import ArgumentError
from mindsd_kit.measure.output_files import check_writable

if TYPE_CHECKING:
    from mindsd_kit.cli.pipelines import Source
    from mindsd_kit.measure.runner import Runner


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    if path.suffix.lower() not in suffixes:
        raise ArgumentError(f"--output {path}: end the name with {' or '.join(suffixes)}")
    check_writable(path, overwrite, "--output", "--overwrite")


def load_runner(source: "Source") -> "Runner":
    from mindsd_kit.cli.running import guarded
    from mindsd_kit.measure.runner import Runner, refuse_several_processes

    refuse_several_processes()
    pipeline = source.load()
    if hasattr(pipeline, "set_progress_bar_config"):
        pipeline.set_progress_bar_config(leave=False, disable=None)  # only on a terminal
    return Runner(pipeline, guarded)
