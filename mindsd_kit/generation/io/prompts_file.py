"""Splits a `--prompts` file into rows: one prompt a line, JSON Lines, a JSON list, or a table."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.generation.io import prompts_table
from mindsd_kit.generation.io.prompts_table import Pairs, Row
from mindsd_kit.text import read_text

MAX_BYTES = 32_000_000
MAX_ROWS = 100_000

_FORMS = 'write one prompt a line, a table with a header row, or JSON such as {"prompt": "a cat", "seed": 1}'
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_OTHER_SUFFIXES = (".yaml", ".yml", ".rtf")  # Each line of these would pass for a prompt.
# A prompt may begin with a brace too, as in "{red|blue} cat", but no quoted key follows it.
_JSON_START = re.compile(r"""\[?\s*\{\s*(["'“]|$)""")
_LIST_START = re.compile(r"""\s*\[\s*(\{\s*"|"([^"\\]|\\.)*"\s*(,|\]\s*$))""")


class _Object(Pairs):
    """A JSON object that keeps its repeated keys."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Object)


def read_lines(path: Path, key_of: Callable[[str], str]) -> list[Row]:
    """For each row, its line number and a function that returns its keys and values, or says what is wrong.

    `key_of` gives the key that a column's heading stands for, or raises.
    """
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        raise ArgumentError(f'--prompts {path} is a workbook; export the sheet with "Save As", as "CSV UTF-8"')
    if suffix in _OTHER_SUFFIXES:
        raise ArgumentError(f"--prompts {path}: {path.suffix} files are not read; {_FORMS}")
    text = re.sub("(?m)^\ufeff+", "", read_text(path, MAX_BYTES))  # Files that were joined have a BOM in the middle.
    if _LIST_START.match(text) or (suffix in _JSON_SUFFIXES and re.match(r'\s*\[\s*["{\]]', text)):
        found = _items(path, text)
    elif suffix in (".csv", ".tsv") or prompts_table.has_header(text, key_of):
        found = prompts_table.rows(path, text, key_of)
    else:
        found = _lines(text, suffix in _JSON_SUFFIXES)
    rows = list(itertools.islice(found, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise ArgumentError(f"--prompts {path} has more than the limit of {MAX_ROWS:,} rows; split it")
    if not rows:
        raise ArgumentError(f"--prompts {path} is empty; {_FORMS}")
    return rows


def _lines(text: str, named_json: bool) -> Iterator[Row]:
    filled = ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    lines = dict(itertools.islice(filled, MAX_ROWS + 1))
    is_json = any(_JSON_START.match(line) or (named_json and line[0] in '{["') for line in lines.values())
    return ((number, functools.partial(_parse, line, is_json)) for number, line in lines.items())


def _parse(line: str, is_json: bool) -> Pairs:
    if line.startswith("```"):
        raise ArgumentError("this is a Markdown fence; remove the line")
    if not is_json:
        return [("prompt", line)]
    try:
        row = _DECODER.decode(line)
    except (RecursionError, ValueError) as error:
        raise ArgumentError(_json_problem(error)) from None
    return _pairs(row)


def _items(path: Path, text: str) -> Iterator[Row]:
    """Of a JSON list. It is checked whole, and then walked for the line of each item."""
    try:
        items = _DECODER.decode(text)
    except (RecursionError, ValueError) as error:
        raise ArgumentError(f"{path}:{getattr(error, 'lineno', 1)}: {_json_problem(error)}") from None
    line, start, end, gap = 1, 0, text.index("[") + 1, re.compile(r"[^\s,]")
    for item in items:
        previous, start = start, next(gap.finditer(text, end)).start()
        line, end = line + text.count("\n", previous, start), _DECODER.raw_decode(text, start)[1]
        yield line, functools.partial(_pairs, item)


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON at column {error.colno} ({error.msg}); {_FORMS}"
    return f"the row is deeply nested or holds a huge number; {_FORMS}"


def _pairs(row: object) -> Pairs:
    if isinstance(row, str):
        return [("prompt", row)]
    if not isinstance(row, _Object):
        raise ArgumentError(f"{brief(row)} is not a JSON object; {_FORMS}")
    return row
