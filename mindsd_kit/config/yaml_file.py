"""Reads a YAML file into plain data, within limits, remembering the line of every key."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from mindsd_kit.config.checked import KeyPath, clean_key
from mindsd_kit.errors import ConfigError, brief

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with aliases expanded

_HINTS = {r"^ *\t": "indent with spaces, not tabs", "^```": "remove the Markdown ``` lines"}
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


class Document(NamedTuple):
    data: object
    lines: dict[KeyPath, int]

    def line_of(self, path: KeyPath) -> int:
        """The line of a key, or of its nearest parent that was written out."""
        path = tuple(clean_key(part) if isinstance(part, str) else part for part in path)
        while path not in self.lines:
            path = path[:-1]
        return self.lines[path]


def read_yaml(path: Path) -> Document:
    text = _read_text(path)
    try:
        return _Builder(path, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))).document()
    except yaml.MarkedYAMLError as error:
        # An unclosed bracket or quote is noticed later than the line that needs the fix.
        unclosed = "flow" in (error.context or "") or "scanning" in (error.context or "")
        mark = (error.context_mark if unclosed else None) or error.problem_mark
        line = mark.line + 1 if mark else 1
        hint = "".join(f"; {fix}" for pattern, fix in _HINTS.items() if re.search(pattern, text, re.MULTILINE))
        raise ConfigError(f"{path}:{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: holds control characters; save it as UTF-8 text") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than the 1 MB limit for configs; check that it is the right file")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\u00a0", " ")  # Text copied from web pages has no-break spaces.


def _plain_scalar(text: str) -> object:
    """YAML 1.2's types. PyYAML's older rules read 010 as 8, 1:30 as 90 and 1e-3 as text."""
    if text.lower() in ("", "~", "null"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if len(text) <= 40 and re.fullmatch(r"[-+]?[0-9]+", text):
        return int(text)
    if len(text) <= 40 and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return text


def _line(event: Any) -> int:
    return event.start_mark.line + 1


class _Builder:
    """Builds from parser events, so that a limit stops the reading as soon as it is passed."""

    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self._path, self._events = path, events
        self._lines: dict[KeyPath, int] = {}
        self._anchors: dict[str, tuple[object, int]] = {}
        self._values = 0

    def document(self) -> Document:
        documents: list[object] = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                first = next(self._events)
                if (data := self._build(first, ())) is None:
                    continue
                if documents:
                    self._refuse(event, "a second YAML document; keep one config in a file")
                self._lines[()] = _line(first)
                documents.append(data)
        if not documents:
            raise ConfigError(f"{self._path}: the config is empty; write at least one key, such as `extends: balanced`")
        return Document(documents[0], self._lines)

    def _refuse(self, event: Any, problem: str) -> NoReturn:
        raise ConfigError(f"{self._path}:{_line(event)}: {problem}")

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            self._refuse(event, f"more than the limit of {MAX_VALUES} values, counting each alias in full")

    def _build(self, event: Any, path: KeyPath) -> object:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, f"alias {brief(event.anchor)} has no finished anchor before it")
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        if event.tag is not None and event.tag not in _CORE_TAGS:
            self._refuse(event, f"the tag {brief(event.tag)} is not allowed; write a plain value")
        if len(path) > MAX_DEPTH:
            self._refuse(event, f"nested deeper than the limit of {MAX_DEPTH} levels")

        before = self._values
        self._count(event, 1)
        if isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(path)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path)
        else:
            is_text = event.tag.endswith(":str") if event.tag else bool(event.style)
            value = event.value if is_text else _plain_scalar(event.value)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _sequence(self, path: KeyPath) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._lines[*path, len(items)] = _line(event)
            items.append(self._build(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, object]:
        pairs: dict[str, object] = {}
        seen: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                self._refuse(event, "a key must be a plain name")
            self._build(event, path)
            name = clean_key(event.value)
            if name in seen:
                self._refuse(event, f"duplicate key {brief(event.value)}, first set on line {seen[name]}; keep one")
            seen[name] = self._lines[*path, name] = _line(event)
            pairs[event.value] = self._build(next(self._events), (*path, name))

        merged = pairs.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise ConfigError(f"{self._path}:{seen['<<']}: `<<` merges mappings, not {brief(defaults)}")
            pairs = {**defaults, **pairs}
        return pairs
