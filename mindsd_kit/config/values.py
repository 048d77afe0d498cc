"""Readers for single config values. Each returns the clean form, or raises ValueError with the fix."""

import numbers
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from mindsd_kit.errors import suggest

MAX_COUNT = 10**9

_DECIMAL = r"(?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?"
_DASH = r"\s*[-\u2010-\u2015\u2212]\s*"  # word processors replace the hyphen


def _number(value: object) -> Fraction | None:
    if isinstance(value, str):
        return Fraction(value) if re.fullmatch(rf"\s*[-+]?{_DECIMAL}\s*", value) else None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    number: Any = value
    return Fraction(str(number)) if abs(number) <= MAX_COUNT else None


def _percent(value: object) -> Fraction | None:
    match = re.fullmatch(rf"\s*({_DECIMAL})\s*%\s*", value) if isinstance(value, str) else None
    return Fraction(match[1]) if match else None


def _percent_text(percent: Fraction) -> str:
    if percent > 100:
        raise ValueError("a percentage cannot exceed 100%")
    return f"{float(percent):.15g}%"


def choice(value: object, choices: Iterable[str]) -> str:
    """One of the choices, in any letter case."""
    valid = {name.lower(): name for name in choices}
    if isinstance(value, str) and value.strip().lower() in valid:
        return valid[value.strip().lower()]
    raise ValueError(suggest(value, valid.values()))


def flag(value: object) -> bool:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if isinstance(value, bool | str) and str(value).strip().lower() in words:
        return words[str(value).strip().lower()]
    raise ValueError("write true or false")


def share(value: object, example: float = 0.8) -> float:
    """A number from 0 to 1, or a percentage."""
    percent = _percent(value)
    number = _number(value) if percent is None else percent / 100
    if number is not None and 0 <= number <= 1:
        return float(number)
    if percent is None and number is not None and 1 < number <= 100:
        raise ValueError(f"it is a share from 0 to 1; write {float(number / 100):g} or {float(number):g}%")
    comma = " (with a point, not a comma)" if isinstance(value, str) and "," in value else ""
    raise ValueError(f"write a share from 0 to 1, such as {example}{comma}, or a percentage, such as {example:.0%}")


def ratio(value: object) -> float:
    """A number from 0 up, or a percentage."""
    percent = _percent(value)
    number = _number(value) if percent is None else percent / 100
    if number is None or not 0 <= number <= MAX_COUNT:
        raise ValueError("write a number from 0 up, such as 0.1 (with a point), or a percentage, such as 10%")
    return float(number)


def count(value: object, minimum: int = 0, alternative: str = "") -> int:
    number = _number(value)
    if number is None or number.denominator != 1 or not minimum <= number <= MAX_COUNT:
        raise ValueError(f"write a whole number from {minimum} to {MAX_COUNT}{alternative}")
    return int(number)


def amount(value: object) -> int | str:
    """A count of steps or layers, or a percentage of them."""
    percent = _percent(value)
    return count(value, alternative=", or a percentage such as 20%") if percent is None else _percent_text(percent)


def selection(value: object) -> str:
    """Indices and ranges, in a list or between commas: `3`, `10-19` or `50%-100%`."""
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(items) <= 1000:
        raise ValueError("give 1 to 1000 indices or ranges")
    return ",".join(map(_range_text, items))


def _range_text(item: object) -> str:
    ends = [_amount_or_none(end) for end in (re.split(_DASH, item, maxsplit=1) if isinstance(item, str) else [item])]
    if len(ends) == 2 and ends[0] == 0 and isinstance(ends[1], str):
        ends[0] = "0%"
    match ends:
        case [int(index)]:
            return str(index)
        case [int(first), int(last)] if first <= last:
            return f"{first}-{last}"
        case [str(first), str(last)] if Fraction(first[:-1]) < Fraction(last[:-1]):
            return f"{first}-{last}"
    raise ValueError("write an index such as 3, or a rising range such as 10-19 or 50%-100% (with % on both ends)")


def _amount_or_none(value: object) -> int | str | None:
    try:
        return amount(value)
    except ValueError:
        return None
