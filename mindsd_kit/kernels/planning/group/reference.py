"""Grouping in plain torch."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import reorder, spread_positions
from mindsd_kit.kernels.parts import in_parts
from mindsd_kit.kernels.planning.group import tree

_AXIS_SAMPLES = 128
_POWER_ITERATIONS = 3


def group(
    x: torch.Tensor, metric: torch.Tensor, order: torch.Tensor, count: torch.Tensor, most: int, size: int
) -> torch.Tensor:
    sharing = x.shape[1] // metric.shape[1]

    def of_part(x: torch.Tensor, metric: torch.Tensor, order: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        order, metric = order.expand(x.shape[:3]), metric.repeat_interleave(sharing, dim=1)
        return torch.cat([_halve(x, metric, order[:, :, :most], count, size), order[:, :, most:]], dim=2)

    return in_parts(of_part, (x, metric, order, count), metric.shape[1], sharing * x.shape[2] * x.shape[3])


def _halve(x: torch.Tensor, metric: torch.Tensor, order: torch.Tensor, count: torch.Tensor, group: int) -> torch.Tensor:
    """All nodes of a level at once."""
    length = order.shape[2]
    for level in _levels(length, group, x.device):
        free = level.positions < count
        tokens = order[:, :, level.positions.clamp(max=length - 1)]
        rows = reorder(x, tokens.flatten(2)).unflatten(2, free.shape)
        drawn = spread_positions(free.sum(dim=1, keepdim=True), min(_AXIS_SAMPLES, free.shape[1]))
        axis = _principal_axis(_pick(rows, drawn[..., None]).float(), metric)
        places = torch.where(free, (rows.float() @ axis[..., None])[..., 0].nan_to_num(), torch.inf)
        order = tokens.gather(3, places.argsort(dim=3, stable=True)).flatten(2)[:, :, level.filled]
    return order


def _pick(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`take_along_dim` would spell the index out, at twice the size of the result."""
    return rows.gather(3, index.expand(*rows.shape[:3], -1, rows.shape[4]))


def _principal_axis(sample: torch.Tensor, metric: torch.Tensor) -> torch.Tensor:
    """`[1, N, nodes, D]`, by power iteration on `[1, N, nodes, samples, D]`, from the farthest sample."""
    sample -= sample.mean(dim=3, keepdim=True)
    farthest = sample.norm(dim=4, keepdim=True).argmax(dim=3, keepdim=True)
    axis = F.normalize(_pick(sample, farthest)[:, :, :, 0] @ metric, dim=3)
    for _ in range(_POWER_ITERATIONS):
        axis = F.normalize((axis[:, :, :, None] @ sample.mT @ sample)[:, :, :, 0] @ metric, dim=3)
    return axis


class _Level(NamedTuple):
    positions: torch.Tensor  # [nodes, the longest node]; a shorter node is filled up with the sequence's length
    filled: torch.Tensor  # [S]: where each position is in `positions.flatten()`


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _levels(tokens: int, group: int, device: torch.device) -> list[_Level]:
    levels = []
    for sizes, _ in tree.levels(tokens, group):
        filled = torch.arange(max(sizes), device="cpu") < torch.tensor(sizes, device="cpu")[:, None]
        positions = torch.where(filled, filled.flatten().cumsum(0).view_as(filled) - 1, tokens)
        levels.append(_Level(positions.to(device), filled.flatten().nonzero()[:, 0].to(device)))
    return levels
