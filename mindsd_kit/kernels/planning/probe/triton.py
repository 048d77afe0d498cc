"""The probe in Triton. A program takes some rows at one level over the exact keys, and then over the summaries."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.planning.moments.triton import moments
from mindsd_kit.kernels.triton_rows import (
    FUSED,
    LOG2_E,
    absorb,
    empty_softmax,
    gather,
    head_of,
    lengths_of,
    padded,
    sample_and_head,
    shared,
    strided,
    tiling,
)
from mindsd_kit.plan import BlockPlan

_LOG2_E = tl.constexpr(LOG2_E)
_NUMBERS = [
    "order_batch_stride", "order_head_stride", "lengths_stride",
    "sharing", "rows", "levels", "blocks", "k_block", "groups", "group",
]  # fmt: skip


@triton.jit(do_not_specialize=_NUMBERS)
def _outputs_by_level(
    Q,  # contiguous
    k, v,
    Order, order_batch_stride, order_head_stride,
    Lengths, lengths_stride,
    Entry,
    KeyMeans, ValueMeans, Gain,  # or None
    Out,
    sharing, rows, levels, blocks, k_block, groups, group, scale,
    SIZE: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, IN_ONE_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, level, lanes = sample * tl.num_programs(1) + head, tl.program_id(0) % levels, tl.arange(0, KEYS)
    mine = row * rows + tl.minimum(tl.program_id(0) // levels * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    columns, value_columns = tl.arange(0, PADDED), tl.arange(0, PADDED_VALUE)
    q = tl.load(Q + mine * SIZE + columns[None, :], mask=(columns < SIZE)[None, :], other=0.0)  # [ROWS, PADDED]
    Order += sample * order_batch_stride + head // sharing * order_head_stride
    keys, values = head_of(k, sample, head // sharing, Order), head_of(v, sample, head // sharing, Order)
    length = tl.load(Lengths + sample * lengths_stride).to(tl.int32)
    Entry += mine * blocks

    state = empty_softmax(ROWS, PADDED_VALUE)
    for first in range(0, length, KEYS):
        positions = first + lanes
        real = positions < length
        if IN_ONE_BLOCK:
            entry = tl.load(Entry + first // k_block)
        else:
            entry = tl.load(Entry + (positions // k_block)[None, :], mask=real[None, :], other=0)
        logits = tl.dot(q, tl.trans(gather(keys, positions, real, columns, SIZE)), input_precision=PRECISION) * scale
        logits = tl.where((entry.to(tl.int32) <= level) & real[None, :], logits, float("-inf"))  # [ROWS, KEYS]
        state = absorb(state, logits, gather(values, positions, real, value_columns, VALUE), PRECISION)

    if KeyMeans is not None:
        for first in tl.range(0, tl.cdiv(length, group), KEYS, num_stages=1):
            count = tl.minimum(length - (first + lanes) * group, group)
            at, real = (row // sharing * groups + first + lanes)[:, None], (count > 0)[:, None]
            key = tl.load(KeyMeans + at * SIZE + columns[None, :], mask=real & (columns < SIZE)[None, :], other=0.0)
            inside = real & (value_columns < VALUE)[None, :]
            value = tl.load(ValueMeans + at * VALUE + value_columns[None, :], mask=inside, other=0.0)
            entry = tl.load(Entry + ((first + lanes) * group // k_block)[None, :], mask=(count > 0)[None, :], other=0)
            logits = tl.dot(q, tl.trans(key.to(q.dtype)), input_precision=PRECISION) * scale
            logits += tl.log2(tl.maximum(count, 1).to(tl.float32))[None, :]
            if Gain is not None:
                logits += tl.load(Gain + tl.trans(at), mask=(count > 0)[None, :], other=0.0) * _LOG2_E
            logits = tl.where(entry.to(tl.int32) > level, logits, float("-inf"))
            state = absorb(state, logits, value.to(q.dtype), PRECISION)

    total, _, weight = state
    Out += (mine * levels + level) * VALUE + value_columns[None, :]
    tl.store(Out, total / tl.where(weight == 0, 1.0, weight)[:, None], mask=(value_columns < VALUE)[None, :])


def probe(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, entry: torch.Tensor, plan: BlockPlan, levels: int, scale: float
) -> torch.Tensor:
    (batch, heads, rows, size), (_, key_heads, tokens, value_size) = q.shape, v.shape
    order, k_block, group = plan.orders(q, k)[1], plan.block_size[1], plan.summary_size
    means = [moments(x, order, plan.key_lengths, group, None).means if group else None for x in (k, v)]
    together, keys, warps, stages = tiling(q, v)
    keys = min(keys, 32) if k_block % keys else keys
    out = q.new_empty(batch, heads, rows, levels, value_size, dtype=torch.float32)
    _outputs_by_level[triton.cdiv(rows, together) * levels, heads, batch](
        q.contiguous(), strided(k), strided(v), *shared(order), *lengths_of(plan.key_lengths, tokens, q.device),
        entry.contiguous(), *means, None if plan.summary_gain is None else plan.summary_gain.contiguous(), out,
        heads // key_heads, rows, levels, entry.shape[3], k_block, triton.cdiv(tokens, group or 1), group,
        scale * LOG2_E,
        size, padded(size), value_size, padded(value_size), together, keys, k_block % keys == 0, gpu.dot_precision(q),
        num_warps=warps, num_stages=stages, **FUSED,
    )  # fmt: skip
    return out
