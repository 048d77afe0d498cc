"""Ordered copies of tokens that fill whole blocks, in few launches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ordering import as_rows, constant, is_token_major, reorder, row_numbers


@constant
def steps(start: int, stop: int, step: int, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.arange(start, stop, step, device=device, dtype=dtype)


def lengths_or(tokens: int, lengths: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """`[B or 1]`. Without padding it is always the same tensor, so that what is derived from it is kept."""
    return _full_length(tokens, device) if lengths is None else lengths


@constant
def _full_length(tokens: int, device: torch.device) -> torch.Tensor:
    return torch.full((1,), tokens, device=device)


@derived
def padding_flags(lengths: torch.Tensor, padded: int) -> torch.Tensor:
    """`[B, 1, padded, 1]`."""
    return steps(0, padded, 1, lengths.device)[:, None] >= lengths[:, None, None, None]


@derived
def group_counts(lengths: torch.Tensor, tokens: int, group: int) -> torch.Tensor:
    """`[B, 1, groups, 1]`: how many tokens of each group are not padding."""
    return (lengths[:, None] - steps(0, tokens, group, lengths.device)).clamp_(0, group)[:, None, :, None]


def picked(x: torch.Tensor, order: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor:
    """The tokens at `[B or 1, 1, any number]` positions of the order."""
    if order is None:
        return reorder(x, positions)
    shape = (max(len(order), len(positions)), order.shape[1], -1)
    return reorder(x, order.int().expand(shape).gather(2, positions.expand(shape)))


def packed(tensors: Sequence[torch.Tensor], order: torch.Tensor | None, length: int) -> torch.Tensor:
    """`[tensors, B, N, length, D]` from BNSD tensors of one shape. Positions past their end repeat token 0."""
    first = tensors[0]
    order = steps(0, first.shape[2], 1, first.device)[None, None] if order is None else order
    order = F.pad(order.int(), (0, length - order.shape[2])) if length != order.shape[2] else order
    result = first.new_empty(len(tensors), *first.shape[:2], length, first.shape[3])
    rows: dict[bool, torch.Tensor] = {}
    for x, target in zip(tensors, result, strict=True):
        if is_token_major(x) not in rows:
            rows[is_token_major(x)] = row_numbers(x, order).flatten()
        torch.index_select(as_rows(x), 0, rows[is_token_major(x)], out=target.flatten(0, 2))
    return result


def clear_padding(x: torch.Tensor, tokens: int, lengths: torch.Tensor | None) -> torch.Tensor:
    """Zeroes, in place, what `packed` holds past each sample's length, or past `tokens`."""
    if lengths is not None:
        x.masked_fill_(padding_flags(lengths, x.shape[3]), 0)
    elif tokens < x.shape[3]:
        x[:, :, :, tokens:].zero_()
    return x
