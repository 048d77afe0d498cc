"""The words that the demo model knows."""

import re
from typing import NamedTuple

from mindsd_kit.errors import ArgumentError, brief

COLOURS = {
    "red": (0.9, -0.8, -0.8),
    "green": (-0.8, 0.8, -0.7),
    "blue": (-0.8, -0.5, 0.95),
    "yellow": (0.95, 0.85, -0.8),
    "white": (0.95, 0.95, 0.95),
    "purple": (0.5, -0.85, 0.9),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
ATTRIBUTES = (tuple(COLOURS), SHAPES, tuple(DIRECTIONS))
MAX_SHAPES = 2
DEFAULT_PROMPT = "a red circle moving right and a blue square moving up"

_FILLERS = ("a", "an", "the", "and", "moving", "moves", "to")


class Subject(NamedTuple):
    """One shape of a prompt. What the prompt leaves open is None."""

    colour: str | None
    shape: str | None
    direction: str | None


def parse_prompt(prompt: str) -> list[Subject]:
    """Read a prompt such as "a red circle moving left and a blue square moving up"."""
    words = re.findall(r"\w+", prompt.lower())
    known = {word for group in (*ATTRIBUTES, _FILLERS) for word in group}
    if unknown := [word for word in words if word not in known]:
        raise _refusal(prompt, f"does not know {brief(unknown[0])}")

    subjects: list[list[str | None]] = []
    for word in words:
        for slot, group in enumerate(ATTRIBUTES):
            if word in group:
                # Attributes come in order, so going back to an earlier one starts the next shape.
                if not subjects or any(subjects[-1][slot:]):
                    subjects.append([None, None, None])
                subjects[-1][slot] = word
    if not 1 <= len(subjects) <= MAX_SHAPES:
        raise _refusal(prompt, f"draws 1 to {MAX_SHAPES} shapes, not {len(subjects)}")
    return [Subject(*subject) for subject in subjects]


def _refusal(prompt: str, problem: str) -> ArgumentError:
    colours, shapes, directions = (", ".join(group) for group in ATTRIBUTES)
    return ArgumentError(
        f"prompt {brief(prompt)}: the demo model {problem}. Write it like {DEFAULT_PROMPT!r}, from these words:\n"
        f"  colours: {colours}\n  shapes: {shapes}\n  directions: {directions}\n  also: {', '.join(_FILLERS)}"
    )
