"""`mindsd generate --prompts`: loads the pipeline once, and runs this rank's share of the rows."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from mindsd_kit.errors import MindsdError, OutOfMemoryError
from mindsd_kit.generation.batch import fingerprints
from mindsd_kit.generation.batch.folder import BatchFolder, BatchPlan, Row
from mindsd_kit.generation.batch.results import DONE, Record
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.session import Session
from mindsd_kit.loading.devices import free_memory
from mindsd_kit.loading.identity import checkpoint_digest
from mindsd_kit.loading.ranks import Team
from mindsd_kit.loading.resolve import ResolvedSpec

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

        def make_plan() -> BatchPlan:
            return folder.plan(rows, checkpoint_digest(session.resolved))

        team.on_first(lambda: stack.enter_context(folder.held()))
        if (plan := team.on_first(make_plan)).pending:
            pipeline = session.load([row.request for row in plan.pending])
            if session.resolved.spec.model is not None:  # Its files may only now have been downloaded.
                plan = team.on_first(make_plan)
        if team.rank == 0:
            _announce(plan)
            _warn_of_other_precisions(plan.finished, session.resolved)
        team.on_first(lambda: folder.begin(plan))  # Only now, so that a model that fails to load costs no record.
        if share := plan.pending[team.group :: team.groups]:
            if hasattr(pipeline, "set_progress_bar_config"):
                pipeline.set_progress_bar_config(disable=True)
            with watch(len(share), team.rank if team.size > 1 else None) as advance:
                for row in _encoded_ahead(share, session):
                    if record := _run_row(row, session, folder, team):
                        advance(f"{row.request.label} {_outcome(record, folder)}")
        team.wait_for_all()
        return (folder.finish(), len(plan.finished)) if team.rank == 0 else None


def _encoded_ahead(rows: list[Row], session: Session) -> Iterator[Row]:
    requests = [row.request for row in rows]
    while rows:
        count = session.encode_ahead(requests)
        yield from rows[:count]
        rows, requests = rows[count:], requests[count:]


def _announce(plan: BatchPlan) -> None:
    if plan.finished or plan.superseded:
        logger.info(f"Resuming: {len(plan.finished)} finished, {len(plan.pending)} to go")
    if plan.changed:
        earlier = {record["fingerprint"] for record in plan.superseded}
        is_new_model = any(row.fingerprint in earlier for row in plan.changed)
        cause = "The model's weights or configs have changed" if is_new_model else "Changed by an edit or a flag"
        logger.info(f"{cause}, and so made again: {_labels(plan.changed)}. The earlier files stay")
    if renamed := [row for row in plan.pending if row.stem != row.wanted_stem]:
        logger.info(f"The name is taken, so the new file's name gains a number: {_labels(renamed)}")


def _warn_of_other_precisions(finished: Sequence[Record], resolved: ResolvedSpec) -> None:
    spec, dtype = resolved.spec, resolved.dtypes["default"]
    if spec.pipeline is not None and spec.dtype.lower() == "auto":  # The user's own pipeline keeps its dtypes.
        dtype = getattr(getattr(resolved.checkpoint.pipeline, "transformer", None), "dtype", dtype)
    now = _precision(str(dtype).removeprefix("torch."), spec.quantize)
    known = (record for record in finished if "dtype" in record)
    kept = Counter(_precision(record["dtype"], record.get("settings", {}).get("quantize")) for record in known)
    for precision in sorted(kept.keys() - {now}):
        logger.warning(
            f"{kept[precision]} of the finished rows ran in {precision}, and this run is in {now}; "
            "they are kept, and --overwrite in place of --resume makes them again"
        )


def _precision(dtype: str, quantize: str | None) -> str:
    return f"{dtype} with --quantize {quantize.lower()}" if quantize else dtype


def _labels(rows: Sequence[Row]) -> str:
    return ", ".join(row.request.label for row in rows[:20]) + ", ..." * (len(rows) > 20)


def _outcome(record: Record, folder: BatchFolder) -> str:
    return f"wrote {folder.path / record['output']}" if record["status"] == DONE else f"failed: {record['error']}"


def _run_row(row: Row, session: Session, folder: BatchFolder, team: Team) -> Record | None:
    """The record, on the rank that writes for its group."""
    targets = []
    try:
        with team.failing_together():
            result = session.generate(row.request, output=lambda clip: targets.append(folder.stage(row, clip)))
    except MindsdError as error:
        problem = str(error), isinstance(error, OutOfMemoryError)
    else:
        return folder.add_result(row, targets[-1], result.to_dict()) if team.writes else None
    free_memory()  # Not in the handler, where the traceback still holds the row's tensors.
    return folder.add_failure(row, *problem) if team.writes else None
