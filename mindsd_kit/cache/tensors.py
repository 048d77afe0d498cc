"""Small tools for the tensors that models and schedulers take and return."""

from collections.abc import Callable
from typing import Any

import torch

from mindsd_kit.upstream import pytree

_SAMPLED = 2**14  # values of each tensor that statistics are taken on


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[..., torch.Tensor], value: Any, *others: Any) -> Any:
    """`value` with each tensor replaced. `function` also gets the tensors at the same place in `others`."""
    return pytree.tree_map(lambda x, *ys: function(x, *ys) if isinstance(x, torch.Tensor) else x, value, *others)


def sampled(x: torch.Tensor, rows: int = 1) -> torch.Tensor:
    """A float32 copy of evenly spaced values, as `[rows, values]`. The stride is odd, to visit every channel."""
    flat = x.reshape(rows, -1)
    return flat[:, :: flat.shape[1] // _SAMPLED | 1].to(torch.float32, copy=True)


def slope(y: torch.Tensor, x: torch.Tensor, ridge: torch.Tensor | float = 0.0) -> torch.Tensor:
    """The least-squares factor from `x` to `y` in each row, or 0 where there is none."""
    return ((x * y).sum(1, keepdim=True) / (x.square().sum(1, keepdim=True) + ridge)).nan_to_num(0.0, 0.0, 0.0)


def per_sample(factors: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return factors.reshape(-1, *[1] * (like.ndim - 1))


def magnitude(x: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(x, 1, dtype=torch.promote_types(x.dtype, torch.float32))


def distance(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return magnitude(x - y)
