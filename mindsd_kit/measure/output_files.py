"""Writes a page, a config or a search's state whole or not at all. Nothing here imports torch."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name}={brief(value)} must be a path")
    return Path(os.path.expanduser(value))


def check_writable(path: Path, overwrite: bool, name: str = "path", switch: str = "overwrite=True") -> None:
    """Raise unless a file could be written. `name` and `switch` are the caller's words for the two arguments."""
    try:
        if not path.parent.is_dir():
            raise ArgumentError(f"{name} {path}: there is no folder {path.parent}; create it first")
        if path.exists() and not path.is_file():
            raise ArgumentError(f"{name} {path} is a folder or a device; name a file")
        if path.exists() and not overwrite:
            raise ArgumentError(f"{name} {path} exists; choose another name, or add {switch}")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ArgumentError(f"{name} {path} cannot be written: {error.strerror}; choose another place") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    try:
        target = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".mindsd-", dir=target.parent) as staging:
            staged = Path(staging, "staged")
            with staged.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            staged.replace(target)
    except OSError as error:
        raise ArgumentError(f"{path} could not be written: {error.strerror or error}") from None


def save_text(path: object, text: str, overwrite: bool) -> None:
    target = as_path("path", path)
    check_writable(target, overwrite)
    with replacing(target) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
