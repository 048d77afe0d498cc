"""Priorities in one launch: some query means pass twice over the summaries, first for their rough output."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels.planning.rank import reference
from mindsd_kit.kernels.planning.rank.block_stats import BlockStats
from mindsd_kit.kernels.triton_rows import (
    FUSED,
    LOG2_E,
    absorb,
    empty_softmax,
    finite,
    lengths_of,
    padded,
    sample_and_head,
)

_TINY = tl.constexpr(reference.TINY)
_GAIN_RATE, _MOST_GAIN = tl.constexpr(reference.GAIN_RATE), tl.constexpr(reference.MOST_GAIN)
_LOG2_E = tl.constexpr(LOG2_E)
_LANES = tl.constexpr(32)  # groups in a turn


@triton.jit
def _load_means(Means, index, real, SIZE: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(Means + index[:, None] * SIZE + columns, mask=real[:, None] & (columns < SIZE), other=0.0)


@triton.jit
def _log_mass(q, keys, first_block, SIZE: tl.constexpr, SPAN: tl.constexpr, SUMMARISED: tl.constexpr):
    """`[rows, lanes]` in base 2, SPAN lanes a block; and each lane's group, if it has keys, and its factor."""
    Means, Variances, length, group, ratio = keys
    lanes = tl.arange(0, _LANES)
    index = (first_block + lanes // SPAN) * ratio + lanes % SPAN
    count = tl.minimum(length - index * group, group)
    real = (lanes % SPAN < ratio) & (count > 0)
    bias, unlikeness = tl.log(tl.maximum(count, 1).to(tl.float32)), tl.full([_LANES], 1.0, tl.float32)
    if SUMMARISED:
        unlikeness = tl.maximum(tl.load(Variances + index, mask=real, other=0.0), _TINY)
        bias += tl.where(unlikeness < 4, unlikeness / 2, 2 * tl.sqrt(unlikeness) - 2)
    logits = tl.dot(q, tl.trans(_load_means(Means, index, real, SIZE, q.shape[1])))
    return (logits + tl.where(real, bias, float("-inf"))[None, :]) * _LOG2_E, index, real, unlikeness


@triton.jit(do_not_specialize=["lengths_stride", "sharing", "rows", "groups", "group", "ratio"])
def _priorities(
    QueryMeans, KeyMeans, KeyVariances,
    ValueMeans, ValueVariances,  # or None
    Lengths, lengths_stride,
    Out, Gains,
    sharing, rows, groups, group, ratio, scale,
    SIZE: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr, SUMMARISED: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, blocks = sample * tl.num_programs(1) + head, tl.cdiv(groups, ratio)
    first_group, mine = row // sharing * groups, tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    q = _load_means(QueryMeans + row * rows * SIZE, mine, mine < rows, SIZE, PADDED) * scale  # [ROWS, PADDED]
    length = tl.load(Lengths + sample * lengths_stride).to(tl.int32)
    keys = (KeyMeans + first_group * SIZE, KeyVariances + first_group, length, group, ratio)
    if ValueMeans is not None:
        ValueMeans += first_group * VALUE
        origin = _load_means(ValueMeans, tl.arange(0, 1), tl.arange(0, 1) == 0, VALUE, PADDED_VALUE)

    state = empty_softmax(ROWS, PADDED_VALUE)
    for first in range(0, blocks, _LANES // SPAN):
        logits, index, real, _ = _log_mass(q, keys, first, SIZE, SPAN, SUMMARISED)
        v = tl.zeros([_LANES, PADDED_VALUE], tl.float32)
        if ValueMeans is not None:  # A common offset would cancel badly.
            v = _load_means(ValueMeans, index, real, VALUE, PADDED_VALUE) - origin
        state = absorb(state, logits, v, None)
    total, peak, weight = state
    rough = total / weight[:, None]  # [ROWS, PADDED_VALUE]
    own = tl.sum(rough * rough, 1)
    written = tl.where(tl.program_id(0) + head % sharing == 0, groups, 0)  # One program writes a key head's gains.

    for first in range(0, blocks, _LANES // SPAN):
        logits, index, real, unlikeness = _log_mass(q, keys, first, SIZE, SPAN, SUMMARISED)
        priority = tl.exp2(logits - peak[:, None]) / weight[:, None] * unlikeness[None, :]
        if ValueMeans is not None:
            v = _load_means(ValueMeans, index, real, VALUE, PADDED_VALUE) - origin
            theirs = tl.sum(v * v, 1) + tl.load(ValueVariances + first_group + index, mask=real, other=0.0)
            priority *= tl.sqrt(tl.maximum(own[:, None] + theirs[None, :] - 2 * tl.dot(rough, tl.trans(v)), _TINY))
        by_block = tl.sum(finite(priority).reshape(ROWS, _LANES // SPAN, SPAN), 2)
        columns = first + tl.arange(0, _LANES // SPAN)[None, :]
        exists = (mine < rows)[:, None] & (columns < blocks)
        tl.store(Out + (row * rows + mine[:, None]) * blocks + columns, by_block, mask=exists)
        if SUMMARISED:
            gains = tl.minimum(finite(unlikeness) * _GAIN_RATE, _MOST_GAIN)
            tl.store(Gains + first_group + index, gains, mask=(tl.arange(0, _LANES) % SPAN < ratio) & (index < written))


def rank(q: torch.Tensor, stats: BlockStats, scale: float) -> tuple[torch.Tensor, torch.Tensor | None]:
    query_means, keys, values, summarised = (
        stats.queries.means,
        stats.keys,
        stats.values,
        stats.key_metric is not None,
    )
    lengths, tokens, k_block = stats.plan.key_lengths, stats.k.shape[2], stats.plan.block_size[1]
    (batch, heads, rows, size), (_, key_heads, groups, group) = query_means.shape, keys.distances.shape
    ratio, value_size = k_block // group, values.means.shape[3] if values else 1
    together = 32 if max(size, value_size) <= 128 else 16
    out = query_means.new_empty(batch, heads, rows, triton.cdiv(groups, ratio))
    gains = torch.empty_like(keys.variances) if summarised else None
    inputs = (query_means, *keys[:2], *(values[:2] if values else (None, None)))
    _priorities[triton.cdiv(rows, together), heads, batch](
        *inputs, *lengths_of(lengths, tokens, out.device), out, gains,
        heads // key_heads, rows, groups, group, ratio, float(scale),
        size, padded(size), value_size, padded(value_size), together, triton.next_power_of_2(ratio), summarised,
        num_stages=2 if together == 32 else 1, **FUSED,
    )  # fmt: skip
    return out, gains
