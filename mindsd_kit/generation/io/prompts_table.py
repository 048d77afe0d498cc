"""A prompts file that a spreadsheet saved: a header row, then cells between commas, semicolons or tabs."""

import csv
import functools
import io
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from mindsd_kit.errors import ArgumentError, MindsdError, brief

logger = logging.getLogger("mindsd_kit.notes")

Pairs = list[tuple[str, object]]
Row = tuple[int, Callable[[], Pairs]]
KeyOf = Callable[[str], str]

_SEPARATORS = "\t;,|"  # The tab comes first: in a file of one column, a comma is part of the prompt.
NOTES = re.compile(r"#.*|id|no\.?|notes?|comments?|remarks?", re.IGNORECASE)
_NUMBERS = ("seed", "steps", "height", "width", "size", "frames", "guidance")
_MAX_TITLE_LINES = 10
_HEAD = 20_000  # characters, in which the header must lie


def has_header(text: str, key_of: KeyOf) -> bool:
    """For a file whose name does not say that it is a table. A prompt may have the word "prompt" between commas."""
    first = text[:_HEAD].lstrip().partition("\n")[0]
    separator = _separator(first, key_of)
    keys = _keys(first, separator, key_of)
    has_tabs = any("\t" in line.strip() and "prompt" in _keys(line, "\t", key_of) for line in _head(text))
    return has_tabs or ("prompt" in keys and all(keys)) or (len(keys) > 1 and all(keys))


def rows(path: Path, text: str, key_of: KeyOf) -> Iterator[Row]:
    lines = _head(text)
    headers = (number for number, line in enumerate(lines) if _is_header(line, key_of))
    if (skipped := next(headers, None)) is None:
        if not text.strip():
            return
        raise ArgumentError(f"{path}:1: no header row has a column named prompt; add a first row such as prompt,seed")
    if any(re.search(r"\w", line) and not line.lower().startswith("sep=") for line in lines[:skipped]):
        logger.info(f"{path}: the header is on line {skipped + 1}, and the lines above it are left out")
    separator = _separator(lines[skipped], key_of)
    body = text.split("\n", skipped)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        headings = next(reader)
        keys = [name if not name or NOTES.fullmatch(name) else key_of(name) for name in map(str.strip, headings)]
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != headings:  # Files that were joined repeat the header.
                yield line, functools.partial(_pairs, keys, cells, separator)
            line = skipped + reader.line_num + 1
    except MindsdError as error:
        raise ArgumentError(f"{path}:{line}: {error}. Begin the heading of a column of notes with #") from None
    except csv.Error as error:
        raise ArgumentError(
            f"{path}:{line}: not a valid table ({error}); put the cell in quotes, and double each quote inside it"
        ) from None


def _pairs(keys: list[str], cells: list[str], separator: str) -> Pairs:
    pairs: Pairs = []
    for column, cell in enumerate(map(str.strip, cells)):
        key = keys[column] if column < len(keys) else ""
        if column == 0 and cell.startswith("```"):
            raise ArgumentError("this is a Markdown fence; remove the line")
        if cell and not key:
            raise ArgumentError(
                f"column {column + 1} holds {brief(cell)}, and has no heading; give it one, "
                f"or put a cell that holds {separator!r} in quotes"
            )
        if cell:
            pairs.append((key, _number(key, cell, separator) if key in _NUMBERS else cell))
    return pairs


def _number(key: str, cell: str, separator: str) -> str:
    """Without a spreadsheet's formatting. Only one that writes decimal points separates cells with commas."""
    text = unicodedata.normalize("NFKC", cell)
    if key == "guidance":
        return text.replace(",", ".")
    if re.fullmatch(r"\d{1,3}\.\d{3}" if separator == "," else r"\d{1,3}[.,]\d{3}", text):
        raise ArgumentError(f"{key}: {cell} may be a fraction or thousands; write only its digits")
    return re.sub(r"\D", "", text) if re.fullmatch(r"\d{1,3}([., ']\d{3})+", text) else text


def _head(text: str) -> list[str]:
    return text[:_HEAD].split("\n")[: _MAX_TITLE_LINES + 1]


def _is_header(line: str, key_of: KeyOf) -> bool:
    keys = _keys(line, _separator(line, key_of), key_of)
    return not line.startswith("# ") and (any(key in keys for key in ("prompt", "image", "video")) or all(keys or [0]))


def _separator(line: str, key_of: KeyOf) -> str:
    return max(_SEPARATORS, key=lambda separator: sum(map(bool, _keys(line, separator, key_of))))


def _keys(line: str, separator: str, key_of: KeyOf) -> list[str | None]:
    """Of the cells that are not empty. None for one that is no heading."""

    def known(cell: str) -> str | None:
        try:
            return key_of(cell.strip(' "')[:40])
        except MindsdError:
            return None

    return [known(cell) for cell in line.split(separator)[:100] if cell.strip(' "')]
