"""How `compare` and `tune` put their figures into text and JSON."""

import math
from collections.abc import Sequence
from typing import Any


def decibels(psnr: float) -> str:
    return "identical" if psnr == math.inf else f"{psnr:.1f} dB"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def aligned(rows: Sequence[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def one_line(value: object, limit: int = 2000) -> str:
    """A user's text, shortened, with line breaks and control characters spelled out."""
    text = str(value)
    text = text if len(text) <= limit else f"{text[: limit - 3]}..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def json_ready(value: Any) -> Any:
    """The same data with None for every number that is not finite."""
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
