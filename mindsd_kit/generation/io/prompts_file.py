"""Splits a `--prompts` file into rows: one prompt a line, JSON, or a table."""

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
_TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_OTHER_SUFFIXES = (".yaml", ".yml", ".rtf")  # Each line of these would pass for a prompt.
# A prompt may begin with a brace too, as in "{red|blue} cat", but no quoted key follows it.
_JSON_START = re.compile(r"""\[?\s*\{\s*(["'“]|$)""")
# Possessive, or matching would take hundreds of bytes for each character of a long prompt.
_LIST_START = re.compile(r"""\s*+\[\s*+(\{\s*+"|"(?:[^"\\]++|\\.)*+"\s*+(,|\]\s*+$))""")
_INDENTED_START = re.compile(r"""\s*+\{(?=\s*+")(?![^\n]*\},?[ \t]*$)""", re.MULTILINE)  # not closed on its first line
_BETWEEN_VALUES = re.compile(r"[\s,]*")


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
        found = _json_values(path, text, text.index("[") + 1, re.compile(r"\]\s*\Z"))
    elif _INDENTED_START.match(text):
        found = _json_values(path, text, 0, re.compile(r"\Z"))
    elif (header := prompts_table.find_header(text, key_of, suffix in _TABLE_SUFFIXES)) is not None:
        found = prompts_table.rows(path, text, header, key_of)
    elif suffix in _TABLE_SUFFIXES and text.strip():
        raise ArgumentError(f"{path}:1: no header row has a column named prompt; add a first row such as prompt,seed")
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
    if prompts_table.RULE.fullmatch(line) or line.lower() == "prompt":
        raise ArgumentError("this line belongs to a table; remove it, or save the table as .csv with a column `prompt`")
    if not is_json:
        return [("prompt", line)]
    try:
        row = _DECODER.decode(line)
    except (RecursionError, ValueError) as error:
        raise ArgumentError(_json_problem(error)) from None
    return _pairs(row)


def _json_values(path: Path, text: str, position: int, closing: re.Pattern[str]) -> Iterator[Row]:
    """From `position` until `closing`. They are decoded one at a time, so that each has its line."""
    line, counted = 1, 0
    while True:
        start = next(_BETWEEN_VALUES.finditer(text, position)).end()
        if closing.match(text, start):
            return
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (RecursionError, ValueError) as error:
            raise ArgumentError(f"{path}:{getattr(error, 'lineno', line)}: {_json_problem(error)}") from None
        yield line, functools.partial(_pairs, value)


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = brief(error.doc[error.pos : error.pos + 20])
        return f"not valid JSON at column {error.colno}, before {found} ({error.msg}); {_FORMS}"
    return f"the row is deeply nested or holds a huge number; {_FORMS}"


def _pairs(row: object) -> Pairs:
    if isinstance(row, str):
        return [("prompt", row)]
    if not isinstance(row, _Object):
        raise ArgumentError(f"{brief(row)} is not a JSON object; {_FORMS}")
    return row
