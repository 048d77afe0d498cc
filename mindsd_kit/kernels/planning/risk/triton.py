"""Each row's risk in one launch: a tile of queries passes once over the groups' mean keys."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.planning.risk.reference import Exposure
from mindsd_kit.kernels.triton_rows import (
    FUSED,
    LOWEST,
    gather,
    head_of,
    padded,
    sample_and_head,
    shared,
    strided,
    tiling,
)

_NUMBERS = [
    "order_batch_stride", "order_head_stride", "groups_batch_stride", "groups_head_stride",
    "sharing", "length", "q_block", "groups", "neighbours",
]  # fmt: skip


@triton.jit(do_not_specialize=_NUMBERS)
def _row_risks(
    q, k,
    Order, order_batch_stride, order_head_stride,
    Groups, groups_batch_stride, groups_head_stride,
    Means, LogMass, Cost, Offsets, Out,
    sharing, length, q_block, groups, neighbours, scale,
    SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, tiles = sample * tl.num_programs(1) + head, tl.cdiv(q_block, ROWS)
    block, columns = tl.program_id(0) // tiles, tl.arange(0, PADDED)
    mine = block * q_block + tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    real = mine < tl.minimum((block + 1) * q_block, length)
    Order += sample * order_batch_stride + head * order_head_stride
    queries = gather(head_of(q, sample, head, Order), mine, real, columns, SIZE)  # [ROWS, PADDED]
    Cost += (row * tl.cdiv(length, q_block) + block) * groups

    peak = tl.full([ROWS], LOWEST, tl.float32)
    total, squares = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, groups, LANES):
        index = first + tl.arange(0, LANES)
        at, exists = row // sharing * groups + index, index < groups
        inside = exists[None, :] & (columns < SIZE)[:, None]
        means = tl.load(Means + at[None, :] * SIZE + columns[:, None], mask=inside, other=0.0)  # [PADDED, LANES]
        logits = tl.dot(queries, means, input_precision=PRECISION) * scale
        logits += tl.load(LogMass + at, mask=exists, other=float("-inf"))[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        losses = weights * tl.load(Cost + index, mask=exists, other=0.0)[None, :]
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        squares = squares * decay * decay + tl.sum(losses * losses, 1)

    Groups += sample * groups_batch_stride + head // sharing * groups_head_stride
    Keys, stride, _ = head_of(k, sample, head // sharing, Order)
    tokens, near = tl.load(Order + mine, mask=real, other=0), tl.zeros([ROWS], tl.float32)
    for neighbour in tl.range(neighbours, num_stages=1):
        theirs = (tokens + tl.load(Offsets + neighbour)) % length
        group = tl.load(Groups + theirs)
        inside_keys = (group >= 0)[:, None] & (columns < SIZE)[None, :]
        keys = tl.load(Keys + theirs[:, None] * stride + columns[None, :], mask=inside_keys, other=0.0)
        logit = tl.sum(queries.to(tl.float32) * keys.to(tl.float32), 1) * scale
        near += tl.load(Cost + group, mask=group >= 0, other=0.0) / (1 + total * tl.exp(peak - logit))
    tl.store(Out + row * length + mine, squares / (total * total) + near * near, mask=real)


def risk(q: torch.Tensor, k: torch.Tensor, exposure: Exposure, scale: float) -> torch.Tensor:
    query_order, q_block, means, log_mass, cost, groups, offsets = exposure
    (batch, heads, length, size), tile = q.shape, tiling(q, k)
    out = cost.new_empty(batch, heads, length)
    _row_risks[cost.shape[2] * triton.cdiv(q_block, tile.rows), heads, batch](
        strided(q), strided(k), *shared(query_order.int()), *shared(groups.int()),
        means.to(q.dtype).contiguous(), log_mass.contiguous(), cost.contiguous(), offsets, out,
        heads // k.shape[1], length, q_block, means.shape[2], len(offsets), float(scale),
        size, padded(size), tile.rows, tile.keys, gpu.dot_precision(q),
        num_warps=tile.warps, num_stages=tile.stages, **FUSED,
    )  # fmt: skip
    return out
