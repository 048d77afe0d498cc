"""The results file of a batch: JSON Lines, with a version in each record."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mindsd_kit.errors import ArgumentError
from mindsd_kit.generation.io.output_files import sync

VERSION = 1
DONE, FAILED = "done", "failed"

Record = dict[str, Any]

_REQUIRED = {
    DONE: {"row": int, "fingerprint": str, "output": str, "bytes": int},
    FAILED: {"row": int, "fingerprint": str, "error": str},
}


def read(path: Path, strict: bool = True) -> list[Record]:
    """A last line that a crash cut short is left out. Unless `strict`, so is any other line that is no record."""
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else (), 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            if not line.strip() or not line.endswith(b"\n"):
                continue
            record = None
        if (problem := _problem(record)) is None:
            records.append(record)
        elif strict:
            raise ArgumentError(f"{path}:{number}: {problem}")
    return records


def append(path: Path, record: Record) -> None:
    """Add the whole line or, on a full disk, none of it. One process at a time."""
    with path.open("ab", buffering=0) as file:
        size, rest = file.tell(), _encode(record)
        try:
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def replace(path: Path, records: Iterable[Record], staged: Path) -> None:
    try:
        with staged.open("wb") as file:
            file.writelines(map(_encode, records))
        sync(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _encode(record: Record) -> bytes:
    text = json.dumps({"version": VERSION, **record}, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Some readers split lines at these.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def _problem(record: Any) -> str | None:
    version = record.get("version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > VERSION:
        return f"version {version} is newer than this release reads; upgrade mindsd-kit"
    required = _REQUIRED.get(str(record.get("status"))) if version == VERSION else None
    is_whole = required is not None and all(isinstance(record.get(key), kind) for key, kind in required.items())
    if not is_whole or (record["status"] == DONE and os.path.basename(record["output"]) != record["output"]):
        return "not a record of mindsd generate; delete the line, or choose another --output"
    return None
