"""Notices when the denoiser is asked something else than at the step before, which no forecast can bridge."""

import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mindsd_kit.cache.tensors import sampled
from mindsd_kit.upstream import pytree, write_count

_TIME = re.compile(r"time|step|sigma|noise_level|^[tr]$")
_FOLLOWS_LATENTS = re.compile(r"control|residual|hint|audio_hidden|latent|sample")
_JUMP = 0.05  # of an argument's norm. A smaller change is a drift, and so is a steady one.


class Conditioning:
    """Follows the arguments of one of a step's passes. It reads from the device only when given other tensors."""

    def __init__(self) -> None:
        self._forms: dict[str, list[object]] = {}  # what has to stay equal
        self._values: dict[str, _Values] = {}

    def changed(self, arguments: Mapping[str, Any], latents: torch.Tensor) -> str | None:
        """The name of an argument that has jumped since the last call, if one has."""
        before, self._forms = self._forms, {}
        jumps: dict[str, torch.Tensor] = {}
        for name, leaves in _named_leaves(arguments):
            self._forms[name] = list(map(_form, leaves))
            if self._forms[name] != before.get(name):
                self._values[name] = _Values(bool(_FOLLOWS_LATENTS.search(name)))
            numbers = [x for x in leaves if isinstance(x, float) or (isinstance(x, torch.Tensor) and x.numel())]
            is_free = not numbers or latents.is_meta or any(x is latents for x in numbers)
            if not is_free and (jump := self._values[name].jumps_to(numbers, latents.device)) is not None:
                jumps[name] = jump
        if before and before != self._forms:
            return next(name for name in (*self._forms, *before) if before.get(name) != self._forms.get(name))
        flags = torch.stack([*jumps.values()]).tolist() if jumps else []
        return next((name for name, flag in zip(jumps, flags, strict=True) if flag), None)


def _named_leaves(arguments: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from _named_leaves({f"{name}.{key}": each for key, each in value.items()})
        elif not _TIME.search(name):
            yield name, pytree.tree_leaves(value)


def _form(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, str | int) else type(leaf)


class _Values:
    """A sample of one argument's values, since a ControlNet's hints are far larger than the latents."""

    def __init__(self, follows_latents: bool) -> None:
        self._follows_latents, self._calls = follows_latents, 0
        self._marks: list[Any] = []
        self._values: torch.Tensor | None = None
        self._change: torch.Tensor | None = None

    def jumps_to(self, numbers: list[Any], device: torch.device) -> torch.Tensor | None:
        """A flag on the device, or None where it is plain that nothing has changed."""
        self._calls += 1
        if self._marks and all(map(_is_unchanged, numbers, self._marks)):
            self._change = None
            return None
        self._marks = [x if isinstance(x, float) else (weakref.ref(x), write_count(x)) for x in numbers]
        parts = (torch.view_as_real(x) if x.is_complex() else x for x in map(torch.as_tensor, numbers))
        values = torch.cat([sampled(x).to(device) for x in parts], dim=1).nan_to_num(0.0, 0.0, 0.0)
        old, self._values = self._values, values
        if old is None:
            return None
        earlier, self._change = torch.zeros_like(old) if self._change is None else self._change, values - old
        size, was, change = values.norm(), old.norm(), self._change.norm()
        if self._follows_latents:  # These move at every step, so only a new strength or a sudden move counts.
            is_sudden = (change > torch.maximum(3 * earlier.norm(), _JUMP * size)) & (self._calls > 2)
            return is_sudden | (torch.maximum(size, was) > 1.5 * torch.minimum(size, was))
        return torch.minimum(change, (self._change - earlier).norm()) > _JUMP * torch.maximum(size, was)


def _is_unchanged(x: torch.Tensor | float, mark: Any) -> bool:
    if isinstance(x, float):
        return x == mark
    return mark[0]() is x and mark[1] is not None and mark[1] == write_count(x)
