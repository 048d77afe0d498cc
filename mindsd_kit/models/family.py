"""The record that describes a kind of model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief
from mindsd_kit.layout import Grid, Span
from mindsd_kit.models.conditioning import less_noisy_frames, takes_first_frame
from mindsd_kit.models.padding import Padding, read_padding


@dataclass(frozen=True)
class Family:
    """Where a kind of model keeps its attention, and what its tokens are.

    Attributes:
        self_attention: patterns for the names of the self-attention modules, in execution order. Within one
            pattern, `|` separates alternatives.
        grids: `(model.config, arguments of forward by name)` → the (frames, height, width) of the image or video,
            then of any reference images; or None to stay dense. It should read only shapes, so that it compiles.
        text: where the other tokens of a call are, which stay exact: "first", "last", or None if there are none.
        cross_attention: patterns for the modules that are always dense.
        timestep: the name of the timestep argument.
        to_scheduler_time: from that argument's value to the scheduler's. None leaves the step to the scheduler.
        decode: for a `grids` that returns a tensor of positions, finds the grids in its values.
        pyramid: layers work on the grid halved any number of times, as in a UNet.
        square_mask: the model spells key padding out as an S×S mask, the product of a row and a column.
        cacheable: the step caches may skip its blocks.
        parallel: diffusers' own plan for Ulysses works, splitting text and image tokens separately.
        prompt: the name of the text argument, which tells guidance branches apart.
        given: `(model.config, tensor arguments of forward)` → a flag for each conditioning frame, which stays
            exact. Without flags, those are the frames with a lower timestep, or else the first frame if the
            pipeline takes an image.
        history: `(model.config, tensor arguments of forward)` → the number of exact tokens right before the video.
        stands_aside: from an attention module's keyword arguments, whether to leave that call to the model.
        feeders: the names of lists of blocks that only prepare text or references, which a cached step skips too.
    """

    self_attention: Sequence[str]
    grids: Callable[[Any, Mapping[str, Any]], Sequence[Sequence[int]] | torch.Tensor | None]
    text: str | None = None
    cross_attention: Sequence[str] = ()
    timestep: str = "timestep"
    to_scheduler_time: Callable[[float], float] | None = float
    decode: Callable[[torch.Tensor], list[Grid] | None] | None = None
    pyramid: bool = False
    square_mask: bool = False
    cacheable: bool = True
    parallel: bool = False
    prompt: str = "encoder_hidden_states"
    given: Callable[[Any, Mapping[str, Any]], torch.Tensor | None] = lambda config, inputs: None
    history: Callable[[Any, Mapping[str, Any]], int] = lambda config, inputs: 0
    stands_aside: Callable[[Mapping[str, Any]], bool] = lambda kwargs: False
    feeders: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("self_attention", "cross_attention", "feeders"):
            patterns = getattr(self, name)
            if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
                raise ArgumentTypeError(f"{name}={brief(patterns)} must be a list such as ['blocks.*.attn1']")
        if self.text not in (None, "first", "last"):
            raise ArgumentError(f"text={brief(self.text)} must be 'first', 'last' or None")
        for name in ("grids", "given", "history"):
            if not callable(getattr(self, name)):
                raise ArgumentTypeError(f"{name}={brief(getattr(self, name))} must be a function of (config, inputs)")

    def visual_spans(
        self, found: Sequence[Grid], config: Any, inputs: Mapping[str, Any], pipeline: object | None
    ) -> tuple[Span, ...]:
        """A pass's grids as spans, with their conditioning frames. This may read the device, so call it once a pass."""
        first, *references = found
        frames = self._conditioning_frames(first, config, inputs, pipeline) if first[0] > 1 else ()
        history = [Span(length)] if (length := self.history(config, inputs)) else []
        return (*history, Span.of_grid(first, frames), *map(Span.of_grid, references))

    def fit(self, visual: Sequence[Span], tokens: int) -> tuple[Span, ...] | None:
        """The layout of a call with this many tokens, if it fits the pass's `visual_spans`."""
        while self.pyramid and (grid := visual[0].grid) and max(grid) > 1 and visual[0].length > tokens:
            visual = [Span.of_grid((1, (grid[1] + 1) // 2, (grid[2] + 1) // 2))]
        others = tokens - sum(span.length for span in visual)
        if others == 0:
            return tuple(visual)
        if others < 0:  # FLUX 3's first blocks see the image without its references.
            return (visual[0],) if visual[0].grid and visual[0].length == tokens else None
        if self.text is None:
            return None
        return (Span(others), *visual) if self.text == "first" else (*visual, Span(others))

    def spans(self, found: Sequence[Grid], tokens: int) -> tuple[Span, ...] | None:
        """`fit`, for plain grids."""
        return self.fit([Span.of_grid(grid) for grid in found], tokens)

    def padding(self, q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None, scale: float) -> Padding | None:
        """An SDPA call's mask as key padding, if it is that."""
        return read_padding(q, k, mask, scale, self.square_mask)

    @staticmethod
    def head_shape(module: Any) -> tuple[int, int] | None:
        """An attention module's heads and head size, if it tells them."""
        heads = getattr(module, "heads", None) or getattr(module, "num_heads", None)
        width = getattr(module, "inner_dim", None) or getattr(getattr(module, "to_query", None), "out_features", None)
        return (heads, width // heads) if isinstance(heads, int) and isinstance(width, int) else None

    def _conditioning_frames(
        self, grid: Grid, config: Any, inputs: Mapping[str, Any], pipeline: object | None
    ) -> tuple[int, ...]:
        flags, timestep, length = self.given(config, inputs), inputs.get(self.timestep), Span.of_grid(grid).length
        if flags is None and isinstance(timestep, torch.Tensor) and timestep.ndim > 1:
            if (timestep := timestep.flatten(1)).shape[1] < length:
                return ()
            flags = less_noisy_frames(timestep[:, -length:] if self.text == "first" else timestep[:, :length], grid[0])
        if flags is None:
            return (0,) if takes_first_frame(pipeline, config) else ()
        marks = [] if flags.is_meta else flags.tolist()  # of latent frames, of which a patch may hold several
        return tuple(sorted({frame * grid[0] // len(marks) for frame, mark in enumerate(marks) if mark}))


def find_modules(model: torch.nn.Module, patterns: Sequence[str]) -> list[torch.nn.Module]:
    """A `*` matches dots too, so the parts of a module that matched are left out."""
    named, found = list(model.named_modules()), []
    for pattern in patterns:
        inside: tuple[str, ...] = ()
        for name, module in named:
            if not name.startswith(inside) and any(fnmatchcase(name, each) for each in pattern.split("|")):
                found.append(module)
                inside = (f"{name}.",)
    return found
