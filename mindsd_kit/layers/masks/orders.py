"""Token orders that depend on geometry alone."""

import functools
from typing import NamedTuple

import torch

from mindsd_kit.layout import Grid, Span


class StaticOrder(NamedTuple):
    order: torch.Tensor  # int64 [S]: the token at each position; grids first, then text
    protected: torch.Tensor  # bool [S], by token


def window_order(grid: Grid, window: Grid) -> torch.Tensor:
    """A grid's tokens, one window after another. Windows at the far edges may be smaller."""
    axes = (torch.arange(side, device="cpu") // min(step, side) for side, step in zip(grid, window, strict=True))
    frame, row, column = torch.meshgrid(*axes, indexing="ij")
    return ((frame * grid[1] + row) * grid[2] + column).flatten().argsort(stable=True)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # The cached tensors may later meet autograd.
def static_order(spans: tuple[Span, ...], window: Grid, protect_first_frame: bool, device: torch.device) -> StaticOrder:
    """Each grid in window order, then the text, which is protected. So is a video's first frame, if asked."""
    pictures, texts, start = [], [], 0
    protected = torch.zeros(sum(span.length for span in spans), dtype=torch.bool, device="cpu")
    for span in spans:
        if span.grid is None:
            texts.append(torch.arange(start, start + span.length, device="cpu"))
            protected[start : start + span.length] = True
        else:
            pictures.append(start + window_order(span.grid, window))
            if protect_first_frame and span.grid[0] > 1:
                protected[start : start + span.length // span.grid[0]] = True
        start += span.length
    return StaticOrder(torch.cat(pictures + texts).to(device), protected.to(device))
