"""What each position of an attention sequence is."""

import math
from dataclasses import dataclass

import torch

Grid = tuple[int, int, int]  # frames, height, width; the last varies fastest


@dataclass(frozen=True)
class Span:
    """Consecutive tokens: a grid of picture tokens, or text when there is no grid."""

    length: int
    grid: Grid | None = None

    @classmethod
    def of_grid(cls, grid: Grid) -> "Span":
        return cls(math.prod(grid), grid)


@dataclass(frozen=True)
class TokenLayout:
    spans: tuple[Span, ...]
    key_mask: torch.Tensor | None = None  # bool [B or 1, S]: False marks padding
    protect: torch.Tensor | None = None  # bool [B or 1, S]: tokens that stay exact, besides the text
    starts_from_image: bool = False  # the first frame is given, as in image-to-video

    @property
    def length(self) -> int:
        return sum(span.length for span in self.spans)

    def first_grid(self) -> tuple[int, Grid]:
        """Where the picture being generated starts, and its grid. Later grids are reference images."""
        start = 0
        for span in self.spans:
            if span.grid is not None:
                return start, span.grid
            start += span.length
        raise ValueError("a token layout needs a grid")
