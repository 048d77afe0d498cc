"""The check in three launches. So few rows would leave most of a GPU idle, so the keys are dealt out in runs."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels import gpu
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
from mindsd_kit.plan import BlockPlan, block_count

_SHORTEST_RUN, _MOST_RUNS = 4096, 8
_ROWS = tl.constexpr(16)  # that one program compares
_SMALLEST = tl.constexpr(1e-37)
_NUMBERS = ["order_batch_stride", "order_head_stride", "lengths_stride", "sharing", "rows", "runs", "run_length"]


@triton.jit(do_not_specialize=_NUMBERS)
def _attend_run(
    q, k, v,
    Tokens,
    Order, order_batch_stride, order_head_stride,
    Lengths, lengths_stride,
    Totals,  # [B, N, rows, runs, PADDED_VALUE]
    Scales,  # [B, N, rows, runs, 2]: the highest logit and the sum of the weights
    sharing, rows, runs, run_length, scale,
    SIZE: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, run = sample * tl.num_programs(1) + head, tl.program_id(0) % runs
    mine = tl.program_id(0) // runs * ROWS + tl.arange(0, ROWS)
    columns, value_columns = tl.arange(0, PADDED), tl.arange(0, PADDED_VALUE)
    queries = gather(head_of(q, sample, head, Tokens + row * rows), mine, mine < rows, columns, SIZE)  # [ROWS, PADDED]
    Order += sample * order_batch_stride + head // sharing * order_head_stride
    keys, values = head_of(k, sample, head // sharing, Order), head_of(v, sample, head // sharing, Order)
    end = tl.minimum(tl.load(Lengths + sample * lengths_stride).to(tl.int32), (run + 1) * run_length)

    state = empty_softmax(ROWS, PADDED_VALUE)
    for first in range(run * run_length, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        real = positions < end
        logits = tl.dot(queries, tl.trans(gather(keys, positions, real, columns, SIZE)), input_precision=PRECISION)
        logits = logits * scale + tl.where(real, 0.0, float("-inf"))[None, :]  # [ROWS, KEYS]
        state = absorb(state, logits, gather(values, positions, real, value_columns, VALUE), PRECISION)

    total, peak, weight = state
    at = (row * rows + mine) * runs + run
    tl.store(Totals + at[:, None] * PADDED_VALUE + value_columns[None, :], total, mask=(mine < rows)[:, None])
    tl.store(Scales + 2 * at, peak, mask=mine < rows)
    tl.store(Scales + 2 * at + 1, weight, mask=mine < rows)


@triton.jit
def _norms(x):
    """Of the rows. Squares are taken in units of the largest value, so that none vanishes."""
    unit = tl.maximum(tl.max(tl.abs(x), 1), _SMALLEST)
    x /= unit[:, None]
    return tl.sqrt(tl.sum(x * x, 1)) * unit


@triton.jit(do_not_specialize=["rows", "runs"])
def _replace_rows(
    Out, out_strides, column_stride,
    Tokens, Weights, Totals, Scales,
    Norms,  # [B, N, rows, 2]: of the row's error and of the row, times the roots of their weights
    rows, runs,
    VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr,
):  # fmt: skip
    """Joins some rows' runs, compares them with the output, and writes them over it."""
    sample, head = sample_and_head()
    mine, columns = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, PADDED_VALUE)[None, :]
    at = (sample * tl.num_programs(1) + head) * rows + mine
    weights = tl.load(Weights + at, mask=mine < rows, other=0.0)
    counts = weights > 0
    total, peak, weight = empty_softmax(_ROWS, PADDED_VALUE)
    for run in range(runs):
        part = at * runs + run
        run_peak = tl.load(Scales + 2 * part, mask=counts, other=0.0)
        new_peak = tl.maximum(peak, run_peak)
        decay, factor = tl.exp2(peak - new_peak), tl.exp2(run_peak - new_peak)
        more = tl.load(Totals + part[:, None] * PADDED_VALUE + columns, mask=counts[:, None], other=0.0)
        total, peak = total * decay[:, None] + more * factor[:, None], new_peak
        weight = weight * decay + tl.load(Scales + 2 * part + 1, mask=counts, other=0.0) * factor
    exact = total / tl.where(weight == 0, 1.0, weight)[:, None]  # [_ROWS, PADDED_VALUE]

    tokens, inside = tl.load(Tokens + at, mask=counts, other=0)[:, None], counts[:, None] & (columns < VALUE)
    Out += sample * out_strides[0] + head * out_strides[1] + tokens * out_strides[2] + columns * column_stride
    error = _norms(tl.load(Out, mask=inside, other=0.0).to(tl.float32) - exact)
    tl.debug_barrier()  # No thread may write what another has yet to read.
    tl.store(Out, exact.to(Out.dtype.element_ty), mask=inside)
    tl.store(Norms + 2 * at, error * tl.sqrt(tl.maximum(weights - 1, 0.0)), mask=mine < rows)
    tl.store(Norms + 2 * at + 1, _norms(exact) * tl.sqrt(weights), mask=mine < rows)


@triton.jit(do_not_specialize=["rows"])
def _relative_error(Norms, Errors, rows):
    lanes, both = tl.arange(0, 512), tl.arange(0, 2)[None, :]
    Norms += tl.program_id(0).to(tl.int64) * rows * 2 + both
    sums, unit = tl.zeros([1, 2], tl.float32), tl.full([], _SMALLEST, tl.float32)
    for first in range(0, rows, 512):
        norms = tl.load(Norms + (first + lanes)[:, None] * 2, mask=(first + lanes < rows)[:, None], other=0.0)
        new_unit = tl.maximum(unit, tl.max(norms))
        norms, shrink, unit = norms / new_unit, unit / new_unit, new_unit
        sums = sums * shrink * shrink + tl.sum(norms * norms, 0)[None, :]
    error, norm = tl.sum(tl.where(both == 0, sums, 0.0)), tl.sum(tl.where(both == 1, sums, 0.0))
    tl.store(Errors + tl.program_id(0), tl.sqrt(error / tl.where(norm == 0, _SMALLEST, norm)))


def check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    tokens: torch.Tensor,
    weights: torch.Tensor,
    plan: BlockPlan,
    scale: float,
) -> torch.Tensor:
    (batch, heads, rows), (_, key_heads, length, value_size), size = tokens.shape, v.shape, q.shape[3]
    tile, runs, tokens = tiling(q, v), min(block_count(length, _SHORTEST_RUN), _MOST_RUNS), tokens.contiguous()
    totals, scales = (weights.new_empty(batch, heads, rows, runs, last) for last in (padded(value_size), 2))
    _attend_run[block_count(rows, tile.rows) * runs, heads, batch](
        strided(q), strided(k), strided(v), tokens,
        *shared(plan.orders(q, k)[1]), *lengths_of(plan.key_lengths, length, q.device), totals, scales,
        heads // key_heads, rows, runs, block_count(length, runs * tile.keys) * tile.keys, scale * LOG2_E,
        size, padded(size), value_size, padded(value_size), tile.rows, tile.keys, gpu.dot_precision(q),
        num_warps=tile.warps, num_stages=tile.stages, **FUSED,
    )  # fmt: skip
    norms, errors = weights.new_empty(batch, heads, rows, 2), weights.new_empty(batch, heads)
    _replace_rows[block_count(rows, _ROWS.value), heads, batch](
        out, out.stride()[:3], out.stride(3), tokens, weights.contiguous(), totals, scales, norms,
        rows, runs, value_size, padded(value_size), **FUSED,
    )  # fmt: skip
    _relative_error[(batch * heads,)](norms, errors, rows, **FUSED)
    return errors
