"""`mindsd generate --prompts`: loads the pipeline once, and runs this rank's share of the rows."""

import contextlib
import logging
from collections.abc import Callable, Sequence

from mindsd_kit.errors import MindsdError, OutOfMemoryError
from mindsd_kit.generation.batch import fingerprints
from mindsd_kit.generation.batch.folder import BatchFolder, Plan, Row
from mindsd_kit.generation.batch.results import DONE, Record
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.session import Session
from mindsd_kit.loading.devices import free_memory
from mindsd_kit.loading.ranks import Team

logger = logging.getLogger("mindsd_kit.notes")

# Is given a rank's number of rows, and the rank if there are several. What it enters is told each row's outcome.
Watch = Callable[[int, int | None], contextlib.AbstractContextManager[Callable[[str], None]]]


def rows_of(session: Session, requests: Sequence[Request], config: str, folder: BatchFolder) -> list[Row]:
    """`config` is the name of a preset or a file."""
    session.check(requests)
    session.check_formats(requests, [request.suffix for request in requests], folder.quality)
    files = session.caller(requests[0]).extras(requests[0]).files
    marks = fingerprints.of_requests(requests, session.resolved.spec, config, files, folder.quality)
    return [Row(number, *pair) for number, pair in enumerate(zip(requests, marks, strict=True), 1)]


def run(
    session: Session,
    rows: Sequence[Row],
    folder: BatchFolder,
    watch: Watch = lambda *_: contextlib.nullcontext(logger.info),
) -> tuple[list[Record], int] | None:
    """Every row's record, and how many were finished before. Only the first rank gets these."""
    team = Team(session.config)
    with contextlib.ExitStack() as stack:

        def open_folder() -> Plan:
            stack.enter_context(folder.held())
            plan = folder.plan(rows)
            _announce(plan)
            return plan

        plan = team.on_first(open_folder)
        if plan.pending:
            pipeline = session.load([row.request for row in plan.pending])
        team.on_first(lambda: folder.begin(plan))  # Only now, so that a model that fails to load costs no record.
        if share := plan.pending[team.group :: team.groups]:
            if hasattr(pipeline, "set_progress_bar_config"):
                pipeline.set_progress_bar_config(disable=True)
            with watch(len(share), team.rank if team.size > 1 else None) as advance:
                for row in share:
                    if record := _run_row(row, session, folder, team):
                        advance(f"{row.request.label} {_outcome(record, folder)}")
        team.wait_for_all()
        return (folder.finish(), len(plan.finished)) if team.rank == 0 else None


def _announce(plan: Plan) -> None:
    if plan.finished or plan.superseded:
        logger.info(f"Resuming: {len(plan.finished)} finished, {len(plan.pending)} to go")
    if plan.changed:
        labels = ", ".join(row.request.label for row in plan.changed[:20]) + ", ..." * (len(plan.changed) > 20)
        logger.info(f"Changed by an edit or a flag, and so made again: {labels}. The earlier files stay")


def _outcome(record: Record, folder: BatchFolder) -> str:
    return f"wrote {folder.path / record['output']}" if record["status"] == DONE else f"failed: {record['error']}"


def _run_row(row: Row, session: Session, folder: BatchFolder, team: Team) -> Record | None:
    """The record, on the rank that writes for its group."""
    try:
        with team.failing_together():
            result = session.generate(row.request)
    except MindsdError as error:
        problem = str(error), isinstance(error, OutOfMemoryError)
    else:
        return folder.add_result(row, result.clip, result.to_dict()) if team.writes else None
    free_memory()  # Not in the handler, where the traceback still holds the row's tensors.
    return folder.add_failure(row, *problem) if team.writes else None
