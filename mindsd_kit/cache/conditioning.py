"""Notices when the denoiser is asked something else than at the step before, which no forecast can bridge."""

import re
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from mindsd_kit.cache.tensors import sampled, tensors_in
from mindsd_kit.upstream import pytree, write_count

_TIME = re.compile(r"time|step|sigma|noise_level|^[tr]$")
_FOLLOWS_LATENTS = re.compile(r"control|residual|hint|audio_hidden|latent|sample")
_JUMP = 0.05  # of an argument's norm. A smaller change is a drift, and so is a steady one.


class Conditioning:
    """Follows the arguments of one of a step's passes. It reads from the device only when given other tensors."""

    def __init__(self) -> None:
        self._forms: dict[str, object] = {}  # what has to stay equal
        self._values: dict[str, _Values] = {}

    def changed(self, arguments: Mapping[str, Any], latents: torch.Tensor) -> str | None:
        """The name of an argument that has jumped since the last call, if one has."""
        before, self._forms = self._forms, {}
        jumps: dict[str, torch.Tensor] = {}
        for key, value in arguments.items():
            holds_latents = any(x is latents for x in tensors_in(value))
            for path, leaf in pytree.tree_flatten_with_path(value)[0]:
                name = key + pytree.keystr(path)
                if _TIME.search(name):
                    continue
                self._forms[name] = _form(leaf)
                if holds_latents or not isinstance(leaf, torch.Tensor | float):
                    continue
                if self._forms[name] != before.get(name):
                    self._values[name] = _Values(bool(_FOLLOWS_LATENTS.search(name)))
                if (jump := self._values[name].jumps_to(leaf)) is not None:
                    jumps[name] = jump.to(latents.device)
        if before and before != self._forms:
            return next(name for name in (*self._forms, *before) if before.get(name) != self._forms.get(name))
        flags = torch.stack([*jumps.values()]).tolist() if jumps else []
        return next((name for name, flag in zip(jumps, flags, strict=True) if flag), None)


def _form(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, str | int) else type(leaf)


class _Values:
    """A sample of one argument's values, since a ControlNet's hints are far larger than the latents."""

    def __init__(self, follows_latents: bool) -> None:
        self._follows_latents = follows_latents
        self._source: object = None
        self._values: torch.Tensor | None = None
        self._change: torch.Tensor | None = None
        self._calls = 0

    def jumps_to(self, x: torch.Tensor | float) -> torch.Tensor | None:
        """A flag on the device, or None where it is plain that nothing has changed."""
        self._calls += 1
        if self._is_same(x) or (x := torch.as_tensor(x)).is_meta or not x.numel():
            self._change = None
            return None
        values = sampled(torch.view_as_real(x) if x.is_complex() else x).nan_to_num(0.0, 0.0, 0.0)
        old, self._values = self._values, values
        if old is None:
            return None
        earlier, self._change = torch.zeros_like(old) if self._change is None else self._change, values - old
        size, was, change = values.norm(), old.norm(), self._change.norm()
        if self._follows_latents:  # These move at every step, so only a new strength or a sudden move counts.
            is_sudden = (change > torch.maximum(3 * earlier.norm(), _JUMP * size)) & (self._calls > 2)
            return is_sudden | (torch.maximum(size, was) > 1.5 * torch.minimum(size, was))
        return torch.minimum(change, (self._change - earlier).norm()) > _JUMP * torch.maximum(size, was)

    def _is_same(self, x: torch.Tensor | float) -> bool:
        before = self._source
        if isinstance(x, float):
            self._source = x
            return x == before
        self._source = weakref.ref(x), (writes := write_count(x))
        return isinstance(before, tuple) and before[0]() is x and writes is not None and writes == before[1]
