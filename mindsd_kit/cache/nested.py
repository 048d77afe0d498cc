"""Tensors inside the lists, tuples and dicts that models and schedulers take and return."""

from collections.abc import Callable
from typing import Any

import torch


def map_nested(function: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    """`value` with each instance of `kind` replaced. A container in which nothing changes stays the same object."""
    if isinstance(value, kind):
        return function(value)
    if not isinstance(value, list | tuple | dict):
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    after = [map_nested(function, item, kind) for item in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    if isinstance(value, dict):
        items = dict(zip(value, after, strict=True))
        return items if type(value) is dict else type(value)(**items)  # diffusers' outputs are dicts too
    return type(value)(*after) if hasattr(value, "_fields") else type(value)(after)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(x: torch.Tensor) -> torch.Tensor:
        found.append(x)
        return x

    map_nested(collect, value)
    return found
