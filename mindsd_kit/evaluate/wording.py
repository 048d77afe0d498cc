"""How figures and a user's words are put into text and JSON."""

import math
from collections.abc import Sequence
from typing import Any

PSNR_BANDS = (
    (math.inf, "The two results are the same, pixel for pixel."),
    (40, "At that level the two results are very hard to tell apart."),
    (30, "At that level the results look alike, and differ in fine detail."),
    (20, "At that level the scene is usually the same, and details visibly differ."),
    (-math.inf, "At that level the results clearly differ."),
)


def decibels(psnr: float) -> str:
    return "identical" if psnr == math.inf else f"{psnr:.1f} dB"


def closeness(psnr: float) -> str:
    """What a PSNR means to the eye, by a rule of thumb."""
    return next(meaning for least, meaning in PSNR_BANDS if psnr >= least)


def factors(low: float, high: float) -> str:
    return f"{low:.2f}× to {high:.2f}×"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a file name or prompt cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def one_line(value: object, limit: int = 2000) -> str:
    """A user's text, shortened, with line breaks and control characters spelled out."""
    text = str(value)
    text = text if len(text) <= limit else f"{text[: limit - 3]}..."
    return printable(text).replace("\n", "\\n")


def json_ready(value: Any) -> Any:
    """The same data with None for every number that is not finite."""
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
