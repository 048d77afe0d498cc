"""Grouping with two launches for each level of the tree, and no sort: a median is found by bisection."""

# mypy: disallow-untyped-defs=False

import functools
import itertools

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels.planning.group import tree
from mindsd_kit.kernels.triton_rows import (
    FUSED,
    centred,
    finite,
    gather,
    head_of,
    offsets_times_metric,
    padded,
    sample_and_head,
    shared,
    spread,
    strided,
)

_SAMPLES = tl.constexpr(64)  # tokens that find a node's axis
_RUN = tl.constexpr(1024)  # tokens that one program places
_PLACE_BITS = tl.constexpr(16)
_LAST_PLACE = tl.constexpr(2**16 - 1)  # that of the tokens that are not free


@triton.jit
def _unit(axis):
    axis /= tl.maximum(tl.max(tl.abs(axis)), 1e-37)
    return axis * tl.rsqrt(tl.maximum(tl.sum(axis * axis), 1.0))


@triton.jit(do_not_specialize=["count_stride", "tokens", "runs", "heads_per_metric"])
def _place(
    x,
    Order,  # int32 [B, N, tokens]
    Places,  # the same shape
    Metric,
    Nodes,  # [nodes, 4]: start, size and the lower half's size
    Count, count_stride,
    tokens, runs, heads_per_metric,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Each token's place on its node's principal axis, for one run of one node."""
    sample, head = sample_and_head()
    row, node = sample * tl.num_programs(1) + head, Nodes + tl.program_id(0) // runs * 4
    start, size = tl.load(node), tl.load(node + 1)
    free = tl.minimum(tl.maximum(tl.load(Count + sample * count_stride).to(tl.int32) - start, 0), size)
    rows, columns, lanes = (
        head_of(x, sample, head, Order + row * tokens + start),
        tl.arange(0, PADDED),
        tl.arange(0, _SAMPLES),
    )

    drawn = spread(lanes, free, _SAMPLES)[None, :]
    Metric += row // heads_per_metric * SIZE * SIZE
    weighted = offsets_times_metric(rows, drawn, drawn < free, Metric, SIZE, PADDED)  # [samples, PADDED]
    mean, offsets = centred(rows, drawn, drawn < free, columns, SIZE)
    farthest = tl.argmax(finite(tl.sum(offsets * offsets, 1)), 0)
    axis = _unit(tl.sum(tl.where((lanes == farthest)[:, None], weighted, 0.0), 0))
    for _ in range(3):
        axis = _unit(tl.sum(weighted * tl.sum(offsets * axis[None, :], 1)[:, None], 0))
    along = tl.sum(offsets * axis[None, :], 1)
    axis *= tl.rsqrt(tl.sum(along * along) / _SAMPLES + 1e-37)

    first = tl.program_id(0) % runs * _RUN
    for at in range(first, tl.minimum(first + _RUN, size), _SAMPLES):
        positions = at + lanes
        offsets = gather(rows, positions, positions < free, columns, SIZE).to(tl.float32) - mean
        place = finite(tl.sum(offsets * axis[None, :], 1))
        step = ((0.5 + 0.5 * (place / (1 + tl.abs(place)))) * (_LAST_PLACE - 2)).to(tl.int32)
        step = tl.where(positions < free, tl.maximum(step, 0), _LAST_PLACE)
        tl.store(Places + row * tokens + start + positions, step, mask=positions < size)


@triton.jit(do_not_specialize=["tokens"])
def _halve(Order, Places, Halved, Nodes, tokens, LANES: tl.constexpr):
    """Moves a node's lowest tokens to its front. Both halves keep their order, so what is not free stays put."""
    sample, head = sample_and_head()
    node, lanes = Nodes + tl.program_id(0) * 4, tl.arange(0, LANES)
    start = (sample * tl.num_programs(1) + head) * tokens + tl.load(node)
    size, lower = tl.load(node + 1), tl.load(node + 2)

    median, below = 0, 0  # the highest place with at most `lower` tokens below it
    bit = tl.full([], _LAST_PLACE + 1, tl.int32)
    for _ in range(_PLACE_BITS):
        bit //= 2
        trial, counts = median + bit, tl.zeros([LANES], tl.int32)
        for at in range(0, size, LANES):
            counts += tl.load(Places + start + at + lanes, mask=at + lanes < size, other=_LAST_PLACE) < trial
        count = tl.sum(counts)
        median, below = tl.where(count <= lower, trial, median), tl.where(count <= lower, count, below)

    ties_left, moved = lower - below, 0
    for at in range(0, size, LANES):
        index = at + lanes
        places = tl.load(Places + start + index, mask=index < size, other=_LAST_PLACE + 1)
        tied = (places == median).to(tl.int32)
        moves = ((places < median) | ((tied != 0) & (tl.cumsum(tied) <= ties_left))).to(tl.int32)
        rank = moved + tl.cumsum(moves)
        target = tl.where(moves != 0, rank - 1, lower + index - rank)
        tl.store(Halved + start + target, tl.load(Order + start + index, mask=index < size), mask=index < size)
        ties_left, moved = ties_left - tl.sum(tied), moved + tl.sum(moves)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _levels(tokens: int, size: int, device: torch.device) -> list[tuple[torch.Tensor, int]]:
    """Each level's nodes, and the size of its largest."""
    levels = list(tree.levels(tokens, size))
    nodes = [
        (end - size, size, lower, 0)
        for sizes, lowers in levels
        for end, size, lower in zip(itertools.accumulate(sizes), sizes, lowers, strict=True)
    ]
    table = torch.tensor(nodes, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    tables = table.split([len(sizes) for sizes, _ in levels]) if levels else ()
    return [(nodes, max(sizes)) for nodes, (sizes, _) in zip(tables, levels, strict=True)]


def group(
    x: torch.Tensor, metric: torch.Tensor, order: torch.Tensor, count: torch.Tensor, most: int, size: int
) -> torch.Tensor:
    batch, heads, tokens, width = x.shape
    order = order.expand(batch, heads, tokens).to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    halved, places, rows, metric = order.clone(), torch.empty_like(order), strided(x), metric.contiguous()
    for nodes, longest in _levels(most, size, x.device):
        runs = triton.cdiv(longest, _RUN.value)
        _place[len(nodes) * runs, heads, batch](
            rows, order, places, metric, nodes, *shared(count, 1),
            tokens, runs, heads // metric.shape[1], width, padded(width), num_warps=8, num_stages=2, **FUSED,
        )  # fmt: skip
        lanes, warps = (4096, 8) if longest > 1024 else (128, 1)
        _halve[len(nodes), heads, batch](order, places, halved, nodes, tokens, lanes, num_warps=warps, **FUSED)
        order, halved = halved, order
    return order
