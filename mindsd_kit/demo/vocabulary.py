"""The words that the demo model knows."""

import re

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
DEFAULT_PROMPT = "a red circle moving right"

_FILLERS = ("a", "an", "the", "moving", "moves", "to")


def parse_prompt(prompt: str) -> list[str | None]:
    """The colour, shape and direction that a prompt names, with None for what it leaves open."""
    words = re.findall(r"\w+", prompt.lower())
    named = [[word for word in words if word in group] for group in ATTRIBUTES]
    if several := next((found for found in named if len(set(found)) > 1), None):
        raise _refusal(prompt, f"draws one shape at a time, so it cannot combine {brief(sorted(set(several)))}")
    known = {word for group in (*ATTRIBUTES, _FILLERS) for word in group}
    if unknown := [word for word in words if word not in known]:
        raise _refusal(prompt, f"does not know {brief(unknown[0])}")
    if not any(named):
        raise _refusal(prompt, "needs a colour, a shape or a direction")
    return [found[0] if found else None for found in named]


def _refusal(prompt: str, problem: str) -> ArgumentError:
    colours, shapes, directions = (", ".join(group) for group in ATTRIBUTES)
    return ArgumentError(
        f"prompt {brief(prompt)}: the demo model {problem}. Write it like {DEFAULT_PROMPT!r}, from these words:\n"
        f"  colours: {colours}\n  shapes: {shapes}\n  directions: {directions}\n  also: {', '.join(_FILLERS)}"
    )
