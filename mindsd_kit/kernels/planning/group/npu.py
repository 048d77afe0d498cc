"""Grouping on Ascend: all heads and all nodes of a level at once, in bfloat16, whose range needs no care."""

from typing import NamedTuple

import torch

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend.packing import picked
from mindsd_kit.kernels.ordering import constant, reorder, spread_positions
from mindsd_kit.kernels.planning.group import tree

_AXIS_SAMPLES = 64
_SQUARINGS = 2


class _Level(NamedTuple):
    """Nodes side by side, each as long as the longest."""

    source: torch.Tensor  # [nodes · length]: where each place is in the level above
    stays: torch.Tensor  # [B or 1, 1, nodes, length]: past the count, or past the node's end
    drawn: torch.Tensor  # [B or 1, 1, nodes · samples]: the places from which each node's axis is found


def group(
    x: torch.Tensor, metric: torch.Tensor, order: torch.Tensor, count: torch.Tensor, most: int, size: int
) -> torch.Tensor:
    order = order.expand(x.shape[:3]).int()
    if most <= size:
        return order
    levels, last_source = _levels(count, most, size)
    # A common offset would take the few bits that a token's place has.
    centre = picked(x, order, levels[0].drawn).mean(dim=2, keepdim=True).nan_to_num_()
    x = (x - centre).bfloat16()
    metric = metric.bfloat16()[:, :, None].expand(-1, -1, x.shape[1] // metric.shape[1], -1, -1).flatten(1, 2)
    tokens = order
    for level in levels:
        tokens = tokens.index_select(2, level.source)
        rows, nodes = reorder(x, tokens), level.stays.shape[2:]
        axis = _principal_axes(reorder(rows, level.drawn).unflatten(2, (nodes[0], -1)), metric)
        places = (axis @ rows.unflatten(2, nodes).mT)[:, :, :, 0].nan_to_num_().masked_fill_(level.stays, torch.inf)
        tokens = tokens.unflatten(2, nodes).gather(3, places.argsort(dim=3, stable=True)).flatten(2)
    return torch.cat([tokens.index_select(2, last_source), order[:, :, most:]], dim=2)


def _principal_axes(sample: torch.Tensor, metric: torch.Tensor) -> torch.Tensor:
    """`[B, N, nodes, 1, D]`: power iteration from the farthest sample, by squaring the samples' Gram matrix."""
    sample -= sample.mean(dim=3, keepdim=True)
    weighted = (sample.flatten(2, 3) @ metric).view_as(sample)
    gram = weighted @ sample.mT
    largest, farthest = gram.diagonal(dim1=3, dim2=4)[:, :, :, None].max(dim=4, keepdim=True)
    gram /= largest
    for _ in range(_SQUARINGS):
        gram = gram @ gram
    return gram.gather(3, farthest.expand(-1, -1, -1, -1, gram.shape[4])) @ weighted


@derived
def _levels(count: torch.Tensor, tokens: int, size: int) -> tuple[list[_Level], torch.Tensor]:
    shapes, last_source = _shapes(tokens, size, count.device)
    levels = []
    for source, positions, starts in shapes:
        stays = positions >= count.clamp(max=tokens)[:, None, None, None]
        drawn = spread_positions((~stays).sum(dim=3, keepdim=True), min(_AXIS_SAMPLES, positions.shape[1]))
        levels.append(_Level(source, stays, (starts + drawn).flatten(2)))
    return levels, last_source


@constant
def _shapes(tokens: int, size: int, device: torch.device) -> tuple[list[list[torch.Tensor]], torch.Tensor]:
    """For each level, its `source`, the position in the order of each place, and each node's first place."""
    shapes, place_of = [], torch.arange(tokens, device="cpu")
    for sizes, _ in tree.levels(tokens, size):
        filled = torch.arange(max(sizes), device="cpu") < torch.tensor(sizes, device="cpu")[:, None]
        positions = filled.flatten().cumsum(0).view_as(filled) - 1
        starts = torch.arange(0, filled.numel(), max(sizes), device="cpu")[:, None]
        shape = place_of[positions.flatten()], positions.masked_fill(~filled, tokens), starts
        shapes.append([x.to(device) for x in shape])
        place_of = filled.flatten().nonzero()[:, 0]
    return shapes, place_of.to(device)
