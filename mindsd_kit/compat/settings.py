"""Reads the arguments that MindIE-SD spells differently from us."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mindsd_kit import arguments
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief, suggest
from mindsd_kit.layers.fused import per_pair
from mindsd_kit.layout import Grid, Span


def backend_for(fused: bool, name: str = "fused") -> str:
    arguments.check_flag(name, fused)
    return "auto" if fused else "reference"


def check_keywords(kwargs: Mapping[str, object], known: list[str]) -> None:
    for name, value in kwargs.items():
        if name not in known:
            raise ArgumentTypeError(f"{name}={brief(value)} is not an argument here; {suggest(name, known)}")


def keep_defaults(user: str, **settings: tuple[object, object]) -> None:
    """Refuse each (value, default) that is set, because `user` could only ignore it."""
    for name, (value, default) in settings.items():
        if value is not None if default is None else value != default:
            raise ArgumentError(f"{user} cannot honour {name}={brief(value)}; leave it at {default}")


def read_mask(attn_mask: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor | None:
    if attn_mask is None:
        return None
    arguments.check_tensor("attn_mask", attn_mask)
    return per_pair("attn_mask", attn_mask if attn_mask.is_floating_point() else attn_mask.bool(), q, k, True)


def key_padding(mask: torch.Tensor | None, k: torch.Tensor) -> torch.Tensor | None:
    if mask is not None and (mask.dtype != torch.bool or mask.shape[1:] != (1, 1, k.shape[2])):
        raise ArgumentError(
            f"attn_mask is {mask.dtype} {list(mask.shape)}, but a sparse call takes only key padding, "
            f"torch.bool [{k.shape[0]} or 1, 1, 1, {k.shape[2]}]; for other masks use sparse_type=None"
        )
    return None if mask is None else mask[:, 0, 0]


def _sides(name: str, shape: Any) -> Grid:
    sides = shape.tolist() if isinstance(shape, torch.Tensor) else shape
    frames, height, width = arguments.integers(name, sides, [3], "(frames, height, width)")
    return frames, height, width


def read_grid(name: str, shape: Sequence[int] | None, txt_len: int, x: torch.Tensor) -> Grid | None:
    if shape is None:
        if txt_len >= max(x.shape[2], 1):
            raise ArgumentError(f"txt_len={txt_len} leaves none of the {x.shape[2]} tokens for the video; lower it")
        return None
    grid = _sides(name, shape)
    if math.prod(grid) + txt_len != x.shape[2]:
        raise ArgumentError(
            f"{name}={grid} and txt_len={txt_len} make {math.prod(grid) + txt_len} tokens, "
            f"but {name[-1]} has {x.shape[2]}; check them and input_layout"
        )
    return grid


def read_spans(video_spans: object, length: int) -> tuple[Span, ...]:
    """The clips, and the tokens between them as text."""
    form = "{'start': token, 'latent_shape': (frames, height, width)}"
    if not isinstance(video_spans, list | tuple) or not video_spans:
        raise ArgumentError(f"video_spans={brief(video_spans)} must be a list of one or more {form}")
    spans, end = [], 0
    for index, clip in enumerate(video_spans):
        name = f"video_spans[{index}]"
        if not isinstance(clip, Mapping) or clip.keys() != {"start", "latent_shape"}:
            raise ArgumentError(f"{name}={brief(clip)} must be {form}")
        start = arguments.integer(f"{name}['start']", clip["start"], end)
        span = Span.of_grid(_sides(f"{name}['latent_shape']", clip["latent_shape"]))
        spans += [Span(start - end), span]
        if (end := start + span.length) > length:
            raise ArgumentError(f"{name} ends at token {end}, but q has {length}; check it and input_layout")
    return tuple(span for span in (*spans, Span(length - end)) if span.length)
