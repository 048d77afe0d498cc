"""Splits a `--prompts` file into rows: one prompt a line, or JSON Lines."""

import codecs
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path

from mindsd_kit.errors import ArgumentError, brief

MAX_BYTES = 32_000_000
MAX_ROWS = 100_000

Pairs = list[tuple[str, object]]

_FORMS = 'write one prompt a line, or one object a line, such as {"prompt": "a cat", "seed": 1}'
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (".csv", ".tsv", ".yaml", ".yml", ".rtf")  # Each line of these would pass for a prompt.
# A prompt may begin with a brace too, as in "{red|blue} cat", but no quoted key follows it.
_JSON_START = re.compile(r"""\[?\s*\{\s*(["'“]|$)""")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: Path) -> list[tuple[int, Callable[[], Pairs]]]:
    """For each row, its line number and a function that returns its keys and values, or says what is wrong."""
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise ArgumentError(f"--prompts {path}: {path.suffix} files are not read; {_FORMS}")
    lines = {}
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # Files that were joined have a BOM in the middle.
            lines[number] = line
        if len(lines) > MAX_ROWS:
            raise ArgumentError(f"--prompts {path} has more than the limit of {MAX_ROWS:,} rows; split it")
    if not lines:
        raise ArgumentError(f"--prompts {path} is empty; {_FORMS}")
    named_json = path.suffix.lower() in _JSON_SUFFIXES
    is_json = any(_JSON_START.match(line) or (named_json and line[0] in '{["') for line in lines.values())
    first_number, first = next(iter(lines.items()))
    if is_json and first.startswith("["):
        raise ArgumentError(f"{path}:{first_number}: a JSON array is not JSON Lines; {_FORMS}")
    return [(number, functools.partial(_parse, line, is_json)) for number, line in lines.items()]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"--prompts {path} cannot be read: {error.strerror}; name a text file") from None
    if len(raw) > MAX_BYTES:
        raise ArgumentError(f"--prompts {path} is larger than the limit of {MAX_BYTES // 10**6} MB; split it")
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        text = raw[: error.start].decode(encoding) + "\0"
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ArgumentError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8")
    return text


class _Object(Pairs):
    """A JSON object that keeps its repeated keys."""


def _parse(line: str, is_json: bool) -> Pairs:
    if line.startswith("```"):
        raise ArgumentError("this is a Markdown fence; remove the line")
    if not is_json:
        return [("prompt", line)]
    try:
        row = json.loads(line, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        raise ArgumentError(f"not valid JSON at column {error.colno} ({error.msg}); {_FORMS}") from None
    except (RecursionError, ValueError):
        raise ArgumentError(f"the row is deeply nested or holds a huge number; {_FORMS}") from None
    if isinstance(row, str):
        return [("prompt", row)]
    if not isinstance(row, _Object):
        raise ArgumentError(f"{brief(line)} is not a JSON object; {_FORMS}")
    return row
