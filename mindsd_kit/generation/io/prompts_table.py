"""A prompts file that is a table: a header row, then cells between commas, semicolons, tabs or bars."""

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
NOTES = re.compile(r"#.*|id|no\.?|notes?|comments?|remarks?|index|unnamed: \d+", re.IGNORECASE)
RULE = re.compile(r"[\s|:+]*+(?:[-=]{2}|-\s*[:|])[-=\s|:+]*+")  # under a Markdown table's header, or under a title
_NUMBERS = ("seed", "steps", "height", "width", "size", "frames", "guidance")
_MAX_TITLE_LINES = 20
_HEAD = 20_000  # characters, in which the header must lie


def find_header(text: str, key_of: KeyOf, is_table: bool) -> int | None:
    """The number of lines above the header. `is_table` is whether the file's name says that there must be one."""
    lines = {number: line for number, line in enumerate(_head(text)) if line.strip()}
    alone = []
    for number, line in lines.items():
        separator = _separator(line, key_of)
        keys = _keys(line, separator, key_of)
        if line.startswith("# ") or not set(keys) - {None, "#"}:
            continue
        is_half_known = 2 * keys.count(None) <= len(keys)
        if len(keys) == 1:
            may_head = is_table or ("prompt" in keys and (number == min(lines) or line.startswith(separator)))
            alone += [number] * may_head
        elif f"{separator} " in line and not is_table:  # A prompt too may have such words between its commas.
            opens_file = number == min(lines) and _heading(line.split(separator)[0]).lower() == "prompt"
            if all(keys) or opens_file or ("prompt" in keys and is_half_known):
                return number
        elif is_half_known or "prompt" in keys or (is_table and {"image", "video"} & set(keys)):
            return number
    # One word is the header only where no line has several headings. "Prompts" is more likely the title.
    return min(alone, key=lambda number: "prompts" in lines[number].lower(), default=None)


def rows(path: Path, text: str, skipped: int, key_of: KeyOf) -> Iterator[Row]:
    """Of a table whose header follows `skipped` lines."""
    lines = _head(text)
    if any(re.search(r"\w", line) and not line.lower().startswith("sep=") for line in lines[:skipped]):
        logger.info(f"{path}: the header is on line {skipped + 1}, and the lines above it are left out")
    separator = _separator(lines[skipped], key_of)
    body = text.split("\n", skipped)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        headings = next(reader)
        keys = [name if not name or NOTES.fullmatch(name) else key_of(name) for name in map(_heading, headings)]
        line = skipped + reader.line_num + 1
        for cells in reader:
            is_repeated_header = cells == headings  # as in files that were joined
            if "".join(cells).strip() and not is_repeated_header and not RULE.fullmatch("|".join(cells)):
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
        if column == 0 and not key and cell.isdecimal():  # pandas' index
            continue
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


def _heading(cell: str) -> str:
    return cell.strip().strip('"*`')  # Markdown may set it in bold, or as code.


def _separator(line: str, key_of: KeyOf) -> str:
    return max(_SEPARATORS, key=lambda separator: sum(key not in (None, "#") for key in _keys(line, separator, key_of)))


def _keys(line: str, separator: str, key_of: KeyOf) -> list[str | None]:
    """Of the cells that are not empty: "#" for a column of notes, and None for a cell that is no heading."""

    def known(heading: str) -> str | None:
        try:
            return "#" if NOTES.fullmatch(heading) else key_of(heading[:40])
        except MindsdError:
            return None

    return [known(heading) for heading in map(_heading, line.split(separator)[:100]) if heading]
