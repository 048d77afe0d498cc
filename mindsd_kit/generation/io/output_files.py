"""Writes files whole or not at all. Nothing here imports torch."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief

STAGING_PREFIX = ".mindsd-"


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name}={brief(value)} must be a path")
    return Path(os.path.expanduser(value))


def can_encode(name: str) -> bool:
    """Whether a file can have the name. In an ASCII locale, most letters cannot be encoded."""
    try:
        os.fsencode(name)
    except UnicodeError:
        return False
    return "\0" not in name


def check_writable(path: Path, overwrite: bool, name: str = "path", switch: str = "overwrite=True") -> None:
    """Raise unless a file could be written. `name` and `switch` are the caller's words for the two arguments."""
    if not can_encode(str(path)):
        raise ArgumentError(f"{name} {brief(str(path))} has a character that file names here cannot hold; remove it")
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
def staging(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """A name to write to. That file takes the place of `path` once it is complete."""
    try:
        target = path.resolve()
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=target.parent) as folder:
            staged = Path(folder, "staged")
            yield staged
            sync(staged)
            publish(staged, target, overwrite)
    except OSError as error:
        raise ArgumentError(
            f"{path} could not be written: {error.strerror or error}; make room, or choose another name"
        ) from None


@contextlib.contextmanager
def replacing(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """As `staging`, with the file open."""
    with staging(path, overwrite) as staged, staged.open("wb") as file:
        yield file


def sync(path: Path) -> None:
    """Through to the disk, so that a power cut cannot leave a named file empty."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def publish(staged: Path, target: Path, overwrite: bool) -> None:
    """Give a staged file its name. Another program may have taken that since it was checked."""
    if not overwrite and os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "a file of that name has appeared")
    staged.replace(target)


def save_text(path: object, text: str, overwrite: bool) -> None:
    target = as_path("path", path)
    check_writable(target, overwrite)
    with replacing(target, overwrite) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
