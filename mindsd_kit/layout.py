"""What each position of an attention sequence is."""

import math
from dataclasses import dataclass

import torch

Grid = tuple[int, int, int]  # frames, height, width; the last varies fastest


@dataclass(frozen=True)
class Span:
    """Consecutive tokens: a grid of image or video tokens, or text when there is no grid."""

    length: int
    grid: Grid | None = None
    conditioning: tuple[int, ...] = ()  # the frames that the user supplied, as in image-to-video

    @classmethod
    def of_grid(cls, grid: Grid, conditioning: tuple[int, ...] = ()) -> "Span":
        return cls(math.prod(grid), grid, conditioning)

    def exact_frames(self, protect_first_frame: bool | None) -> tuple[int, ...]:
        """With None the conditioning frames, with True the first too, and with False none. An image has none."""
        if self.grid is None or self.grid[0] == 1 or protect_first_frame is False:
            return ()
        return (0, *self.conditioning) if protect_first_frame and 0 not in self.conditioning else self.conditioning


@dataclass(frozen=True)
class TokenLayout:
    spans: tuple[Span, ...]
    key_mask: torch.Tensor | None = None  # bool [B or 1, S]: False marks padding
    protect: torch.Tensor | None = None  # bool [B or 1, S]: tokens that stay exact, besides the text
    # Stands for one forward pass, whose layers share what follows from the two masks. That is freed with it.
    pass_token: torch.Tensor | None = None

    @property
    def length(self) -> int:
        return sum(span.length for span in self.spans)

    def free_tokens(self, protect_first_frame: bool | None) -> int:
        """How many tokens are neither text nor in an exact frame. `key_mask` and `protect` may take more away."""
        return sum(
            span.length - len(span.exact_frames(protect_first_frame)) * span.grid[1] * span.grid[2]
            for span in self.spans
            if span.grid is not None
        )

    def first_grid(self) -> tuple[int, Grid]:
        """Where the image or video being generated starts, and its grid. Later grids are reference images."""
        start = 0
        for span in self.spans:
            if span.grid is not None:
                return start, span.grid
            start += span.length
        raise ValueError("a token layout needs a grid")
