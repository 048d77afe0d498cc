"""Predicts the arguments of a step's second call of the denoiser from those of its first.

In a loop with classifier-free guidance, each argument of the second call is either the same as in the first, like the
latents and the timestep, or the same as one step earlier, like the negative prompt.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from mindsd_kit.upstream import pytree

Arguments = Mapping[int | str, Any]  # by position or keyword

_PLAIN = (torch.Tensor, type(None), int, float, str, enum.Enum, np.generic, torch.Size, torch.dtype, torch.device)


def copied(arguments: Arguments) -> Arguments:
    """A copy that the loop cannot change. FLUX's, for one, rewrites a dictionary between its two calls."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, arguments)


def is_plain(value: Any) -> bool:
    """Whether it holds only tensors and constants. Any other object may keep state, as a key/value cache does."""
    return all(isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves(value))


def layout(value: Any) -> Any:
    """Its structure, and each tensor's shape and dtype."""
    leaves, structure = pytree.tree_flatten(value)
    return structure, [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else type(x) for x in leaves]


def same(a: Any, b: Any) -> bool:
    if not (is_plain(a) and layout(a) == layout(b)):
        return False
    pairs = zip(pytree.tree_leaves(a), pytree.tree_leaves(b), strict=True)
    return all(torch.equal(x, y) if isinstance(x, torch.Tensor) else x == y for x, y in pairs)


class Pattern(NamedTuple):
    """How the two calls of one step were related."""

    first_layout: Any
    names: tuple[int | str, ...]  # of the second call's arguments
    constants: Arguments  # those of them that differed from the first call's

    @classmethod
    def learn(cls, first: Arguments, second: Arguments) -> "Pattern":
        differing = {name: x for name, x in second.items() if name not in first or not same(first[name], x)}
        return cls(layout(first), tuple(second), differing)

    def predict(self, first: Arguments) -> Arguments | None:
        """None if the first call has changed its form, since the model might then refuse the prediction."""
        if layout(first) != self.first_layout:
            return None
        return {name: self.constants[name] if name in self.constants else first[name] for name in self.names}
