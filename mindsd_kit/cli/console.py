"""Terminal output. Results go to standard output, and everything else to standard error."""

import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from mindsd_kit.evaluate.wording import printable, table


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._say_once = functools.cache(say)  # A picture is read to check it, and again for each row.

    def emit(self, record: logging.LogRecord) -> None:
        self._say_once("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


@contextlib.contextmanager
def notes_shown() -> Iterator[None]:
    """Print the notes that loading and generating log."""
    logger, handler = logging.getLogger("mindsd_kit.notes"), _Notes()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def libraries_print_to_stderr() -> Iterator[None]:
    """Keep standard output for the result. Native code prints too: gloo does in torch 2.9."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def print_result(text: str, data: dict[str, Any], as_json: bool) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(json.dumps(data) if as_json else printable(text).encode(encoding, "backslashreplace").decode(encoding))


def facts_table(facts: dict[str, Any]) -> str:
    return table([(name, str(value)) for name, value in facts.items() if value is not None])
