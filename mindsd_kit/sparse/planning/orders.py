"""Token orders that depend on geometry alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mindsd_kit.layout import Grid, Span


@dataclass(frozen=True, eq=False)  # What is derived from one is cached by its identity.
class StaticOrder:
    order: torch.Tensor  # int64 [S]: the token at each position; grids first, then text
    protected: torch.Tensor  # bool [S], by token


GridOrder = Callable[[Grid, Any], torch.Tensor]


def cells(grid: Grid, cell: Grid, device: torch.device | str = "cpu") -> torch.Tensor:
    """`[tokens, 3]`: the (frame, row, column) of the cell that holds each token. Cells at the far edges are smaller."""
    axes = (torch.arange(side, device=device).int() // min(step, side) for side, step in zip(grid, cell, strict=True))
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=3).view(-1, 3)


def window_order(grid: Grid, window: Grid) -> torch.Tensor:
    """A grid's tokens, one window after another."""
    frame, row, column = cells(grid, window).T
    return ((frame * grid[1] + row) * grid[2] + column).argsort(stable=True)


def snake_order(grid: Grid, tile: Grid) -> torch.Tensor:
    """Tile after tile, turning round at each edge, so that a block that straddles tiles holds neighbours."""
    frame, row, column = cells(grid, tile).T
    rows, columns = row[-1] + 1, column[-1] + 1
    line = frame * rows + torch.where(frame % 2 == 0, row, rows - 1 - row)
    return (line * columns + torch.where(line % 2 == 0, column, columns - 1 - column)).argsort(stable=True)


def lattice_order(grid: Grid, period: int) -> torch.Tensor:
    """First the tokens whose row and column agree modulo `period`, then each shifted copy of that lattice."""
    _, row, column = cells(grid, (1, 1, 1)).T
    return ((row - column) % period).argsort(stable=True)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # The cached tensors may later meet autograd.
def static_order(
    spans: tuple[Span, ...],
    grid_order: GridOrder,
    argument: Any,
    protect_first_frame: bool | None,
    device: torch.device,
) -> StaticOrder:
    """Each grid in `grid_order(grid, argument)`, then the text. Text is protected, and so are exact frames."""
    grids, texts, start = [], [], 0
    protected = torch.zeros(sum(span.length for span in spans), dtype=torch.bool, device="cpu")
    for span in spans:
        if span.grid is None:
            texts.append(torch.arange(start, start + span.length, device="cpu"))
            protected[start : start + span.length] = True
        else:
            grids.append(start + grid_order(span.grid, argument))
            protected[start : start + span.length].view(span.grid[0], -1)[
                list(span.exact_frames(protect_first_frame))
            ] = True
        start += span.length
    return StaticOrder(*(x.to(device, non_blocking=True) for x in (torch.cat(grids + texts), protected)))
