"""Selection in one launch, by bisecting the bits of each row's lowest kept score. No size is compiled in."""

# mypy: disallow-untyped-defs=False

from fractions import Fraction

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels.triton_rows import FUSED, finite, lengths_of, sample_and_head, shared

_ROWS = tl.constexpr(4)  # one for each warp
_LANES = tl.constexpr(256)
_BELOW_ALL = tl.constexpr(-(2**31))


@triton.jit
def _load(source, first):
    """`[rows, lanes]`: the scores; the same as integers in the same order, lowest if not free; and which are fixed."""
    Scores, Fixed, real_blocks = source
    columns = first + tl.arange(0, _LANES)[None, :]
    scores = finite(tl.load(Scores + columns, mask=columns < real_blocks, other=0.0))
    fixed = tl.load(Fixed + columns, mask=columns < real_blocks, other=1) != 0
    magnitude = tl.abs(scores).to(tl.int32, bitcast=True)
    return scores, tl.where(fixed, _BELOW_ALL, tl.where(scores < 0, -magnitude, magnitude)), fixed


@triton.jit
def _count_above(source, bound):
    counts = tl.zeros([_ROWS, _LANES], tl.int32)
    for first in range(0, source[2], _LANES):
        counts += _load(source, first)[1] > bound[:, None]
    return tl.sum(counts, 1)


_NUMBERS = [
    "fixed_batch_stride", "fixed_head_stride", "fixed_row_stride", "lengths_stride",
    "rows", "blocks", "k_block", "numerator", "denominator",
]  # fmt: skip


@triton.jit(do_not_specialize=_NUMBERS)
def _select(
    Scores,
    Fixed, fixed_batch_stride, fixed_head_stride, fixed_row_stride,
    Lengths, lengths_stride,
    Threshold,  # or None
    Mask,
    rows, blocks, k_block, numerator, denominator,
):  # fmt: skip
    sample, head = sample_and_head()
    mine = tl.minimum(tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), rows - 1)[:, None]
    at = ((sample * tl.num_programs(1) + head) * rows + mine) * blocks
    real_blocks = tl.cdiv(tl.load(Lengths + sample * lengths_stride).to(tl.int32), k_block)
    Fixed += sample * fixed_batch_stride + head * fixed_head_stride + mine * fixed_row_stride
    source = (Scores + at, Fixed, real_blocks)

    # The lowest kept score is the lowest that has fewer than `keep` above it.
    lowest = tl.full([_ROWS], _BELOW_ALL, tl.int32)
    keep = tl.cdiv(_count_above(source, lowest).to(tl.int64) * numerator, denominator).to(tl.int32)
    for bit in range(32):
        trial = lowest ^ (tl.full([_ROWS], 1, tl.int32) << (31 - bit))
        lowest = tl.where(_count_above(source, trial - 1) >= keep, trial, lowest)
    ties_left = keep - _count_above(source, lowest)

    for first in range(0, blocks, _LANES):
        scores, ranks, kept = _load(source, first)
        tied = (ranks == lowest[:, None]).to(tl.int32)
        kept |= (ranks > lowest[:, None]) | ((tied != 0) & (tl.cumsum(tied, 1) <= ties_left[:, None]))
        if Threshold is not None:
            kept |= scores >= tl.load(Threshold + at // blocks)
        columns = first + tl.arange(0, _LANES)[None, :]
        tl.store(Mask + at + columns, (kept & (columns < real_blocks)).to(tl.uint8), mask=columns < blocks)
        ties_left -= tl.sum(tied, 1)


def select(
    scores: torch.Tensor,
    fixed: torch.Tensor,
    lengths: torch.Tensor | None,
    k_block: int,
    share: Fraction,
    threshold: torch.Tensor | None,
) -> torch.Tensor:
    batch, heads, rows, blocks = scores.shape
    mask = scores.new_empty(scores.shape, dtype=torch.uint8)
    _select[triton.cdiv(rows, _ROWS.value), heads, batch](
        scores.contiguous(), *shared(fixed.view(torch.uint8), 3), *lengths_of(lengths, blocks * k_block, mask.device),
        None if threshold is None else threshold.contiguous(), mask,
        rows, blocks, k_block, share.numerator, share.denominator, **FUSED,
    )  # fmt: skip
    return mask.view(torch.bool)
