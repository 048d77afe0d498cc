"""`mindsd generate --prompts`: loads the pipeline once, and runs this rank's share of the rows."""

import contextlib
import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import MindsdError, OutOfMemoryError
from mindsd_kit.generation import running
from mindsd_kit.generation.batch import fingerprints
from mindsd_kit.generation.batch.folder import BatchFolder, Plan, Row
from mindsd_kit.generation.batch.results import DONE, Record
from mindsd_kit.generation.job import Job
from mindsd_kit.generation.source import Source
from mindsd_kit.loading.ranks import Team
from mindsd_kit.patching.api import Handle, patch

logger = logging.getLogger("mindsd_kit.notes")

# Is given a rank's number of rows, and the rank if there are several. What it enters is told each row's outcome.
Watch = Callable[[int, int | None], contextlib.AbstractContextManager[Callable[[str], None]]]


def rows_of(source: Source, jobs: Sequence[Job], config: str, folder: BatchFolder) -> list[Row]:
    """`config` is the name of a preset or a file."""
    running.check_formats(source, jobs, [job.suffix for job in jobs], folder.quality)
    files = source.caller(jobs[0]).extras.files
    marks = fingerprints.of_jobs(jobs, source.options, config, files, folder.quality)
    return [Row(number, *pair) for number, pair in enumerate(zip(jobs, marks, strict=True), 1)]


def run(
    source: Source,
    config: Config,
    rows: Sequence[Row],
    folder: BatchFolder,
    watch: Watch = lambda *_: contextlib.nullcontext(logger.info),
) -> tuple[list[Record], int] | None:
    """Every row's record, and how many were finished before. Only the first rank gets these."""
    team = Team(config)
    with contextlib.ExitStack() as stack:

        def open_folder() -> Plan:
            stack.enter_context(folder.held())
            plan = folder.plan(rows)
            _announce(plan)
            return plan

        plan = team.on_first(open_folder)
        if plan.pending:
            pipeline = source.load()
            handle = stack.enter_context(patch(pipeline, config))
        team.on_first(lambda: folder.begin(plan))  # Only now, so that a model that fails to load costs no record.
        if share := plan.pending[team.group :: team.groups]:
            if hasattr(pipeline, "set_progress_bar_config"):
                pipeline.set_progress_bar_config(disable=True)
            with watch(len(share), team.rank if team.size > 1 else None) as advance:
                for row in share:
                    if record := _run_row(row, source, handle, config, folder, team):
                        advance(_outcome(record, folder))
        team.wait_for_all()
        return (folder.finish(), len(plan.finished)) if team.rank == 0 else None


def _announce(plan: Plan) -> None:
    if plan.finished or plan.superseded:
        logger.info(f"Resuming: {len(plan.finished)} finished, {len(plan.pending)} to go")
    if plan.changed:
        lines = ", ".join(str(row.job.line) for row in plan.changed[:20]) + ", ..." * (len(plan.changed) > 20)
        logger.info(f"Changed by an edit or a flag, and so made again: line {lines}. The earlier files stay")


def _outcome(record: Record, folder: BatchFolder) -> str:
    outcome = f"wrote {folder.path / record['output']}" if record["status"] == DONE else f"failed: {record['error']}"
    return f"line {record['line']} {outcome}"


def _run_row(
    row: Row, source: Source, handle: Handle, config: Config, folder: BatchFolder, team: Team
) -> Record | None:
    """The record, on the rank that writes for its group."""
    try:
        with team.failing_together():
            clip, details = running.generate(source, handle, config, row.job)
    except MindsdError as error:
        problem = str(error), isinstance(error, OutOfMemoryError)
    else:
        return folder.add_result(row, clip, details) if team.writes else None
    _free_memory(source.running)  # Not in the handler, where the traceback still holds the row's tensors.
    return folder.add_failure(row, *problem) if team.writes else None


def _free_memory(pipeline: Any) -> None:
    if hasattr(pipeline, "maybe_free_model_hooks"):
        pipeline.maybe_free_model_hooks()  # A call that ends early leaves offloaded components on the device.
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()
