"""An `--output` that is one file."""

import itertools
import os
from pathlib import Path

from mindsd_kit.errors import ArgumentError
from mindsd_kit.generation.io.output_files import check_writable


def unused_name(suffix: str) -> Path:
    names = (Path(f"mindsd-{number}{suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def check(path: Path | None, suffixes: tuple[str, ...], overwrite: bool) -> None:
    """Raise unless a result could be written. None stands for an unused name in the current folder."""
    path = path or unused_name(suffixes[0])
    if path.suffix.lower() not in suffixes:
        raise ArgumentError(f"--output {path}: end the name with {', '.join(suffixes)}")
    check_writable(path, overwrite, "--output", "--overwrite")
