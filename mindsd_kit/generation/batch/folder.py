"""The `--output` folder of a batch, which a crash at any moment leaves fit to resume.

A row's file is staged whole, then recorded, then given its name. So a named file always has its record, and a record
without its file is completed from the staged one. With `--overwrite`, the files of an earlier run are set aside first,
and each is deleted when its row has a new one.
"""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from mindsd_kit.errors import ArgumentError
from mindsd_kit.generation.batch import results
from mindsd_kit.generation.batch.results import DONE, FAILED, Record
from mindsd_kit.generation.io import encoding, output_files
from mindsd_kit.generation.request import Request

_STAGED, _SET_ASIDE = ".part", ".old"


class _NotWritten(ArgumentError):
    """A row's file failed, and the batch goes on."""


@dataclass(frozen=True)
class Row:
    number: int
    request: Request
    fingerprint: str
    stem: str = ""  # of its file; a plan chooses it
    weights: str | None = None  # identifies the model that will make it

    @property
    def wanted_stem(self) -> str:
        return (self.request.name or "").removesuffix(self.request.suffix) or f"{self.number:04}-{self.fingerprint[:8]}"

    def record(self, status: str, **details: object) -> Record:
        request = {key: value for key, value in self.request.settings().items() if value is not None}
        request |= {key: str(path) for key, path in request.items() if isinstance(path, Path)}
        request |= {"lora": list(map(str, self.request.lora))} if self.request.lora is not None else {}
        place = {"row": self.number, "line": self.request.line}
        identity = {"fingerprint": self.fingerprint, "weights": self.weights}
        return {**place, "status": status, **request, **details, **identity}


@dataclass(frozen=True)
class BatchPlan:
    pending: list[Row]
    finished: list[Record]
    superseded: list[Record]  # finished once, but no row asks for them now
    changed: list[Row]  # the pending rows whose place had a finished row


class BatchFolder:
    def __init__(self, path: Path, resume: bool, overwrite: bool, quality: int | None = None) -> None:
        self.path, self._resume, self._overwrite, self.quality = path, resume, overwrite, quality
        self.results_file, self._superseded_file = path / "results.jsonl", path / "superseded.jsonl"
        self._staging = path / ".mindsd"
        self._locks = self._staging / "run.lock", self._staging / "results.lock"

    def check(self) -> None:
        """Raise unless a batch could be written here. Changes nothing."""
        with self._explained():
            if not self.path.is_dir() and (os.path.lexists(self.path) or self.path.suffix.lower() in encoding.SUFFIXES):
                raise ArgumentError(f"--output {self.path}: a batch makes many files; name a folder, such as out/")
            for file in (self.results_file, self._superseded_file):
                if self._resume:
                    results.read(file)
                elif os.path.lexists(file) and not self._overwrite:
                    raise ArgumentError(f"{file} exists; add --resume to go on, or --overwrite to start again")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock of a process that is killed."""
        lock = FileLock(self._locks[0])
        with self._explained():
            self._staging.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise ArgumentError(f"--output {self.path} is in use by another run; wait, or choose another") from None
        try:
            self.check()  # Another run may have come and gone since the first check.
            yield
        finally:
            with contextlib.suppress(OSError):  # While it is held: afterwards, the file may be another run's lock.
                for file in reversed(self._locks):
                    file.unlink(missing_ok=True)
            lock.release()
            with contextlib.suppress(OSError):  # What is still staged is for the next run.
                self._staging.rmdir()

    def plan(self, rows: Sequence[Row], weights: str | None) -> BatchPlan:
        """Rows are matched by content, so those that only moved stay finished."""
        with self._explained():
            current = results.read(self.results_file) if self._resume else []
            older = results.read(self._superseded_file) if self._resume else []
            by_name = {record["output"]: record for record in (*older, *current) if record["status"] == DONE}
            self._settle_staged(by_name)
            made, superseded = defaultdict(list), []
            for record in sorted(filter(self._is_intact, by_name.values()), key=lambda record: -record["row"]):
                if record.get("weights", weights) == weights:  # Those of 0.1.0 do not say, and are kept.
                    made[record["fingerprint"]].append(record)
                else:
                    superseded.append(record)
        taken = {_stem(record) for record in itertools.chain(superseded, *made.values())}
        pending, finished = [], []
        for row in rows:
            if made[row.fingerprint]:
                finished.append({**made[row.fingerprint].pop(), "row": row.number, "line": row.request.line})
            else:
                pending.append(replace(row, stem=self._free_stem(row, taken), weights=weights))
                taken.add(pending[-1].stem.casefold())
        superseded = sorted(itertools.chain(superseded, *made.values()), key=lambda record: record["output"])
        vacated = {record["row"] for record in superseded}
        # A row that has failed may have taken the process with it, so it does not go first.
        failed = {record["fingerprint"] for record in current if record["status"] == FAILED}
        pending.sort(key=lambda row: row.fingerprint in failed)
        return BatchPlan(pending, finished, superseded, [row for row in pending if row.number in vacated])

    def begin(self, plan: BatchPlan) -> None:
        with self._explained():
            if self._overwrite:
                self._set_aside(plan.pending)
            # At every moment, each record is in at least one of the two files.
            if plan.superseded:
                self._replace(self._superseded_file, [*plan.superseded, *plan.finished])
            self._replace(self.results_file, plan.finished)
            if plan.superseded:
                self._replace(self._superseded_file, plan.superseded)
            else:
                self._superseded_file.unlink(missing_ok=True)

    def stage(self, row: Row, clip: encoding.Clip) -> Path:
        """Writes the row's file out of sight, and returns the name that `add_result` will give it."""
        target = self.path / (row.stem + (row.request.suffix or clip.default_suffix()))
        with self._staged(target) as staged:
            encoding.encode(clip, staged, target.suffix.lower(), self.quality)
            output_files.sync(staged)
        return target

    def add_result(self, row: Row, target: Path, details: Record) -> Record:
        """A file that cannot be named fails its row. A record that cannot be written raises."""
        try:
            with self._staged(target) as staged:
                record = row.record(DONE, **details, output=target.name, bytes=staged.stat().st_size)
                self._append(record)
                self._publish(staged, target)
        except _NotWritten as error:
            return self.add_failure(row, str(error))
        return record

    @contextlib.contextmanager
    def _staged(self, target: Path) -> Iterator[Path]:
        staged = self._staging / (target.name + _STAGED)
        try:
            yield staged
        except Exception as error:
            with contextlib.suppress(OSError):
                staged.unlink()
            if isinstance(error, OSError):
                raise _NotWritten(f"{target} could not be written: {error.strerror or error}") from None
            raise

    def add_failure(self, row: Row, error: str, out_of_memory: bool = False) -> Record:
        record = row.record(FAILED, error=error, out_of_memory=out_of_memory)
        self._append(record)
        return record

    def finish(self) -> list[Record]:
        """Put the records in the rows' order, and return them."""
        with self._explained():
            written = results.read(self.results_file)
            records = [record for _, record in sorted({record["row"]: record for record in written}.items())]
            if records != written:
                self._replace(self.results_file, records)
        return records

    def _free_stem(self, row: Row, taken: set[str]) -> str:
        def is_free(stem: str) -> bool:
            files = (self.path / (stem + end) for end in (*encoding.SUFFIXES, row.request.suffix or ".mp4"))
            return stem.casefold() not in taken and (self._overwrite or not any(map(os.path.lexists, files)))

        numbered = (f"{row.wanted_stem}-{count}" for count in itertools.count(2))
        return next(filter(is_free, itertools.chain([row.wanted_stem], numbered)))

    def _set_aside(self, rows: Sequence[Row]) -> None:
        """Frees the rows' names, so that an earlier result cannot pass for a new one if this run ends early."""
        stems = {row.stem.casefold() for row in rows}
        inputs = {path.resolve() for row in rows for path in row.request.settings().values() if isinstance(path, Path)}
        for record in results.read(self.results_file, strict=False) + results.read(self._superseded_file, strict=False):
            if record["status"] == DONE and _stem(record) in stems:
                file = self.path / record["output"]
                if file.is_file() and file.resolve() not in inputs:
                    file.replace(self._staging / (file.name + _SET_ASIDE))

    def _publish(self, staged: Path, target: Path) -> None:
        output_files.publish(staged, target, self._overwrite)
        (self._staging / (target.name + _SET_ASIDE)).unlink(missing_ok=True)

    def _settle_staged(self, recorded: dict[str, Record]) -> None:
        for staged in list(self._staging.glob(f"*{_STAGED}")):
            record, target = recorded.get(staged.stem), self.path / staged.stem
            if record is not None and record["bytes"] == staged.stat().st_size:
                with contextlib.suppress(FileExistsError):
                    self._publish(staged, target)
            staged.unlink(missing_ok=True)

    def _is_intact(self, record: Record) -> bool:
        file = self.path / record["output"]
        return file.is_file() and file.stat().st_size == record["bytes"]

    def _append(self, record: Record) -> None:
        with self._explained(), FileLock(self._locks[1]):
            results.append(self.results_file, record)

    def _replace(self, file: Path, records: list[Record]) -> None:
        results.replace(file, records, self._staging / (file.name + _STAGED))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ArgumentError(
                f"--output {self.path} cannot be written: {error.strerror or error}; "
                "make room or choose another place. --resume keeps the rows that are finished"
            ) from None


def _stem(record: Record) -> str:
    return Path(record["output"]).stem.casefold()
