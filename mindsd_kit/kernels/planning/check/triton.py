"""The check in five launches. So few rows would leave most of a GPU idle, so their keys are shared out in runs."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.planning.check import reference
from mindsd_kit.kernels.planning.check.sample import MOST_DRAWN, rank_bounds, reaches, row_counts, row_weights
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
_DRAWN, _LANES = tl.constexpr(MOST_DRAWN), tl.constexpr(128)
_STANDARD_ERRORS = tl.constexpr(reference.STANDARD_ERRORS)
_WORST_ROW, _WORST_LONE_ROW = tl.constexpr(reference.WORST_ROW), tl.constexpr(reference.WORST_LONE_ROW)
_LOST_ERROR, _LOST_REACH = tl.constexpr(reference.LOST_ERROR), tl.constexpr(reference.LOST_REACH)
_LONE_SHARE = tl.constexpr(reference.LONE_SHARE)
_KEY_NUMBERS = ["order_batch_stride", "order_head_stride", "lengths_stride", "sharing"]


@triton.jit
def _attend(
    queries, keys, values, start, end, scale,
    SIZE: tl.constexpr, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The running softmax of some queries over the keys from `start` to `end`."""
    columns, value_columns = tl.arange(0, queries.shape[1]), tl.arange(0, PADDED_VALUE)
    state = empty_softmax(queries.shape[0], PADDED_VALUE)
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        real = positions < end
        logits = tl.dot(queries, tl.trans(gather(keys, positions, real, columns, SIZE)), input_precision=PRECISION)
        logits = logits * scale + tl.where(real, 0.0, float("-inf"))[None, :]  # [rows, KEYS]
        state = absorb(state, logits, gather(values, positions, real, value_columns, VALUE), PRECISION)
    return state


@triton.jit(do_not_specialize=[*_KEY_NUMBERS, "tokens", "rows", "runs", "run_length"])
def _attend_run(
    q, k, v,
    Ranked, Bounds,
    Order, order_batch_stride, order_head_stride,
    Lengths, lengths_stride,
    Totals,  # [B, N, rows, runs, PADDED_VALUE]
    Scales,  # [B, N, rows, runs, 2]: the highest logit and the sum of the weights
    sharing, tokens, rows, runs, run_length, scale,
    SIZE: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, run = sample * tl.num_programs(1) + head, tl.program_id(0) % runs
    mine = tl.program_id(0) // runs * ROWS + tl.arange(0, ROWS)
    ranks, value_columns = tl.load(Bounds + 1 + mine, mask=mine < rows, other=0), tl.arange(0, PADDED_VALUE)
    queries = gather(head_of(q, sample, head, Ranked + row * tokens), ranks, mine < rows, tl.arange(0, PADDED), SIZE)
    Order += sample * order_batch_stride + head // sharing * order_head_stride
    keys, values = head_of(k, sample, head // sharing, Order), head_of(v, sample, head // sharing, Order)
    end = tl.minimum(tl.load(Lengths + sample * lengths_stride).to(tl.int32), (run + 1) * run_length)
    state = _attend(queries, keys, values, run * run_length, end, scale, SIZE, VALUE, PADDED_VALUE, KEYS, PRECISION)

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


@triton.jit(do_not_specialize=["weights_stride", "tokens", "rows", "runs"])
def _replace_rows(
    out,
    Ranked, Bounds, Weights, weights_stride, Totals, Scales,
    Norms,  # [B, N, rows, 3]: of the row's error, of the exact row, and of the one that it replaces
    tokens, rows, runs,
    VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr,
):  # fmt: skip
    """Joins some rows' runs, compares them with the output, and writes them over it."""
    sample, head = sample_and_head()
    mine, columns = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, PADDED_VALUE)[None, :]
    at = (sample * tl.num_programs(1) + head) * rows + mine
    counts = tl.load(Weights + sample * weights_stride + mine, mask=mine < rows, other=0.0) > 0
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

    Ranked += (sample * tl.num_programs(1) + head) * tokens + tl.load(Bounds + 1 + mine, mask=counts, other=0)
    Out, stride, _ = head_of(out, sample, head, Ranked)
    Out += tl.load(Ranked)[:, None] * stride + columns
    inside = counts[:, None] & (columns < VALUE)
    sparse = tl.load(Out, mask=inside, other=0.0).to(tl.float32)
    tl.debug_barrier()  # No thread may write what another has yet to read.
    tl.store(Out, exact.to(Out.dtype.element_ty), mask=inside)
    tl.store(Norms + 3 * at, _norms(sparse - exact), mask=mine < rows)
    tl.store(Norms + 3 * at + 1, _norms(exact), mask=mine < rows)
    tl.store(Norms + 3 * at + 2, _norms(sparse), mask=mine < rows)


@triton.jit(do_not_specialize=["lengths_stride", "tokens"])
def _output_norms(out, Ranked, Lengths, lengths_stride, Pieces, tokens, VALUE: tl.constexpr, PADDED: tl.constexpr):
    """One for each piece of a head's real rows."""
    sample, head = sample_and_head()
    row, ranks = sample * tl.num_programs(1) + head, tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    real = ranks < tl.load(Lengths + sample * lengths_stride)
    x = gather(head_of(out, sample, head, Ranked + row * tokens), ranks, real, tl.arange(0, PADDED), VALUE)
    norm = _norms(_norms(x.to(tl.float32))[None, :])
    tl.store(Pieces + row * tl.num_programs(0) + tl.program_id(0) + tl.arange(0, 1), norm)


@triton.jit
def _sampled(source, first, unit):
    """Some of the exact rows: their weights and squared errors, and what they add to the squared norm."""
    Weights, Norms, rows = source
    index = first + tl.arange(0, _DRAWN)
    weights = tl.load(Weights + index, mask=index < rows, other=0.0)
    error = tl.load(Norms + 3 * index, mask=weights > 0, other=0.0) / unit
    exact = tl.load(Norms + 3 * index + 1, mask=weights > 0, other=0.0) / unit
    sparse = tl.load(Norms + 3 * index + 2, mask=weights > 0, other=0.0) / unit
    return weights, error * error, (exact * exact - sparse * sparse) * (weights - 1)


@triton.jit(do_not_specialize=["weights_stride", "lengths_stride", "rows", "pieces", "risky"])
def _judge(
    Bounds, Reaches, Weights, weights_stride, Norms, Pieces, Lengths, lengths_stride,
    Verdicts,  # [B, N, 3]
    rows, pieces, risky, squared_limit,
):  # fmt: skip
    """As the reference's. The drawn rows come first, and fit one turn."""
    sample, head = sample_and_head()
    row, lanes = sample * tl.num_programs(1) + head, tl.arange(0, _LANES)
    norm, unit = 0.0, _SMALLEST + tl.zeros([], tl.float32)
    for first in range(0, pieces, _LANES):
        norms = tl.load(Pieces + row * pieces + first + lanes, mask=first + lanes < pieces, other=0.0)
        new_unit = tl.maximum(unit, tl.max(norms))
        norms, shrink, unit = norms / new_unit, unit / new_unit, new_unit
        norm = norm * shrink * shrink + tl.sum(norms * norms)
    source = (Weights + sample * weights_stride, Norms + row * rows * 3, rows)
    drawn_weights, drawn_errors, corrections = _sampled(source, 0, unit)
    norm += tl.sum(corrections)
    norm = tl.where(norm < 1e-30, 1e-30, norm)  # `maximum` would swallow NaN.
    others = drawn_errors / norm * tl.maximum(drawn_weights - 1, 0.0)
    lone = tl.sum(others) * _LONE_SHARE

    length = tl.load(Lengths + sample * lengths_stride).to(tl.float32)
    count, before, variance = 0.0, 0.0, 0.0
    for first in range(0, rows, _DRAWN):
        weights, errors, _ = _sampled(source, first, unit)
        parts = errors / norm * weights
        variances = parts * errors / norm * tl.maximum(weights - 1, 0.0)
        bound = before + tl.cumsum(parts) + _STANDARD_ERRORS * tl.sqrt(variance + tl.cumsum(variances))
        worst = tl.where(parts > lone, _WORST_LONE_ROW, _WORST_ROW)
        too_much = (bound > squared_limit) | (errors / norm * length > worst * worst * squared_limit)
        index = first + tl.arange(0, _DRAWN)
        lost = (tl.load(Bounds + 1 + index, mask=index < rows, other=0) + 1) * _LOST_REACH
        counts = tl.where(errors / norm * length > _LOST_ERROR, lost, tl.load(Reaches + index, mask=index < rows))
        count = tl.maximum(count, tl.max(tl.where(too_much & (index < rows), counts, 0.0)))
        before, variance = before + tl.sum(parts), variance + tl.sum(variances)
    count = tl.minimum(count, length)
    drawn_ranks = tl.load(Bounds + 1 + tl.arange(0, _DRAWN), mask=tl.arange(0, _DRAWN) < rows, other=0)
    tl.store(Verdicts + 3 * row, tl.sqrt(tl.sum(tl.where(drawn_ranks >= count, others, 0.0))))
    tl.store(Verdicts + 3 * row + 1, tl.maximum(count - risky, 0.0))
    tl.store(Verdicts + 3 * row + 2, tl.where(tl.sum(others) > squared_limit, squared_limit / tl.sum(others), 1.0))


@triton.jit(do_not_specialize=[*_KEY_NUMBERS, "tokens", "risky"])
def _add_rows(
    q, k, v, out,
    Ranked,
    Order, order_batch_stride, order_head_stride,
    Lengths, lengths_stride,
    Verdicts,
    sharing, tokens, risky, scale,
    SIZE: tl.constexpr, PADDED: tl.constexpr, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """There is a program for every tile of rows, and most of them end at once."""
    sample, head = sample_and_head()
    row, first = sample * tl.num_programs(1) + head, risky + tl.program_id(0) * ROWS
    count = risky + tl.load(Verdicts + 3 * row + 1).to(tl.int32)
    if first >= count:
        return
    mine, columns = first + tl.arange(0, ROWS), tl.arange(0, PADDED_VALUE)[None, :]
    Ranked += row * tokens
    queries = gather(head_of(q, sample, head, Ranked), mine, mine < count, tl.arange(0, PADDED), SIZE)
    Order += sample * order_batch_stride + head // sharing * order_head_stride
    keys, values = head_of(k, sample, head // sharing, Order), head_of(v, sample, head // sharing, Order)
    length = tl.load(Lengths + sample * lengths_stride).to(tl.int32)
    total, _, weight = _attend(queries, keys, values, 0, length, scale, SIZE, VALUE, PADDED_VALUE, KEYS, PRECISION)
    Out, stride, _ = head_of(out, sample, head, Ranked)
    Out += tl.load(Ranked + mine, mask=mine < count, other=0)[:, None] * stride + columns
    tl.store(Out, (total / weight[:, None]).to(Out.dtype.element_ty), mask=(mine < count)[:, None] & (columns < VALUE))


def check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    ranked: torch.Tensor,
    plan: BlockPlan,
    scale: float,
    limit: float,
) -> reference.CheckedError:
    (batch, heads, length, size), (_, key_heads, _, value_size), tile = q.shape, v.shape, tiling(q, v)
    bounds, weights = rank_bounds(length, q.device), row_weights(plan.key_lengths, length, q.device)
    ranked, risky, rows = ranked.contiguous(), row_counts(length)[0], len(bounds) - 1
    runs = min(block_count(length, _SHORTEST_RUN), _MOST_RUNS)
    inputs, lengths = [strided(x) for x in (q, k, v)], lengths_of(plan.key_lengths, length, q.device)
    keys, value_sizes = (*shared(plan.orders(q, k)[1]), *lengths), (value_size, padded(value_size))
    constants = (size, padded(size), *value_sizes, tile.rows, tile.keys, gpu.dot_precision(q))
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **FUSED}

    totals, scales = (weights.new_empty(batch, heads, rows, runs, last) for last in (padded(value_size), 2))
    _attend_run[block_count(rows, tile.rows) * runs, heads, batch](
        *inputs, ranked, bounds, *keys, totals, scales,
        heads // key_heads, length, rows, runs, block_count(length, runs * tile.keys) * tile.keys, scale * LOG2_E,
        *constants, **options,
    )  # fmt: skip
    pieces = block_count(length, _LANES.value)
    norms, piece_norms, verdicts = (weights.new_empty(batch, heads, count) for count in (rows * 3, pieces, 3))
    _replace_rows[block_count(rows, _ROWS.value), heads, batch](
        strided(out),
        ranked,
        bounds,
        *shared(weights, 1),
        totals,
        scales,
        norms,
        length,
        rows,
        runs,
        *value_sizes,
        **FUSED,
    )
    _output_norms[pieces, heads, batch](
        strided(out), ranked, *lengths, piece_norms, length, *value_sizes, num_warps=8, **FUSED
    )
    _judge[1, heads, batch](
        bounds,
        reaches(length, q.device),
        *shared(weights, 1),
        norms,
        piece_norms,
        *lengths,
        verdicts,
        rows,
        pieces,
        risky,
        limit**2,
        **FUSED,
    )
    _add_rows[block_count(length - risky, tile.rows), heads, batch](
        *inputs, strided(out), ranked, *keys, verdicts, heads // key_heads, length, risky, scale * LOG2_E,
        *constants, **options,
    )  # fmt: skip
    return reference.CheckedError(*verdicts.unbind(2))
