"""Each row's risk in two launches: one finds the longest keys, and in the other a tile of queries meets them."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.planning.risk import reference
from mindsd_kit.kernels.triton_rows import (
    FUSED,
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

_HIGHEST_LOG = tl.constexpr(reference.HIGHEST_LOG)
_FAR = tl.constexpr(reference.FAR)
_TYPICAL_ROWS = tl.constexpr(reference.TYPICAL_ROWS)
_LONGEST_STRETCH = tl.constexpr(128)


@triton.jit(
    do_not_specialize=["order_batch_stride", "order_head_stride", "lengths_stride", "tokens", "stretch", "k_block"]
)
def _longest_keys(
    k,
    Order, order_batch_stride, order_head_stride,
    Lengths, lengths_stride,
    Keys, KeyBlocks, TokenBlocks,  # Blocks are -1 for padding.
    tokens, stretch, k_block,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, lanes, columns = sample * tl.num_programs(1) + head, tl.arange(0, _LONGEST_STRETCH), tl.arange(0, PADDED)
    first, length = tl.program_id(0) * stretch, tl.load(Lengths + sample * lengths_stride)
    exists, real = (lanes < stretch) & (first + lanes < tokens), (lanes < stretch) & (first + lanes < length)
    Order += sample * order_batch_stride + head * order_head_stride
    mine = tl.load(Order + first + lanes, mask=exists, other=0)
    tl.store(TokenBlocks + row * tokens + mine, tl.where(real, (first + lanes) // k_block, -1), mask=exists)

    keys = gather(head_of(k, sample, head, Order), first + lanes, real, columns, SIZE).to(tl.float32)
    longest, at = tl.argmax(tl.sum(keys * keys, 1), 0), row * tl.num_programs(0) + tl.program_id(0)
    key = tl.sum(tl.where((lanes == longest)[:, None], keys, 0.0), 0)
    tl.store(Keys + at * PADDED + columns, key.to(Keys.dtype.element_ty))
    tl.store(KeyBlocks + at, tl.where(first + longest < length, (first + longest) // k_block, -1))


@triton.jit
def _squared_weights(logits, lse):
    return tl.exp(tl.minimum(2 * (logits - lse), _HIGHEST_LOG))


@triton.jit
def _distances(Distances, positions, length):
    distances = tl.load(Distances + positions, mask=positions < length, other=0.0)
    return tl.where(distances < float("inf"), distances, 0.0)


_NUMBERS = [
    "order_batch_stride", "order_head_stride", "mask_batch_stride", "mask_head_stride", "mask_row_stride",
    "sharing", "length", "q_block", "stretches", "neighbours", "distances_stride",
]  # fmt: skip


@triton.jit(do_not_specialize=_NUMBERS)
def _row_risks(
    q, k,
    Order, order_batch_stride, order_head_stride,
    Mask, mask_batch_stride, mask_head_stride, mask_row_stride,
    Keys, KeyBlocks, TokenBlocks, Lse, Offsets, Distances, distances_stride, Out,
    sharing, length, q_block, stretches, neighbours, scale,
    SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, tiles = sample * tl.num_programs(1) + head, tl.cdiv(q_block, ROWS)
    block, columns = tl.program_id(0) // tiles, tl.arange(0, PADDED)
    mine = block * q_block + tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    real = mine < tl.minimum((block + 1) * q_block, length)
    Order += sample * order_batch_stride + head * order_head_stride
    Mask += sample * mask_batch_stride + head * mask_head_stride + block * mask_row_stride
    queries = gather(head_of(q, sample, head, Order), mine, real, columns, SIZE)  # [ROWS, PADDED]
    tokens = tl.load(Order + mine, mask=real, other=0)
    lse, stride = tl.load(Lse + row * length + tokens), tl.cdiv(length, _TYPICAL_ROWS)
    Distances += row * distances_stride
    typical = tl.sum(_distances(Distances, tl.arange(0, _TYPICAL_ROWS) * stride, length)) / tl.cdiv(length, stride)
    far = tl.minimum(_distances(Distances, mine, length) / (typical * _FAR + 1e-30), 2.0)
    own_keys = gather(head_of(k, sample, head // sharing, Order), mine, real, columns, SIZE)
    own = _squared_weights(tl.sum(queries.to(tl.float32) * own_keys.to(tl.float32), 1) * scale, lse)
    far, risks = far * far, tl.zeros([ROWS], tl.float32)

    for first in range(0, stretches, LANES):
        at, exists = row // sharing * stretches + first + tl.arange(0, LANES), first + tl.arange(0, LANES) < stretches
        keys = tl.load(Keys + at[None, :] * PADDED + columns[:, None], mask=exists[None, :], other=0.0)
        blocks = tl.load(KeyBlocks + at, mask=exists, other=-1)
        skipped = tl.load(Mask + blocks, mask=blocks >= 0, other=1) == 0
        logits = tl.dot(queries, keys, input_precision=PRECISION) * scale  # [ROWS, LANES]
        risks += tl.sum(tl.where(skipped[None, :], _squared_weights(logits, lse[:, None]), 0.0), 1)

    TokenBlocks += row // sharing * length
    K, key_stride, _ = head_of(k, sample, head // sharing, Order)
    for neighbour in tl.range(neighbours, num_stages=1):
        theirs = (tokens + tl.load(Offsets + neighbour)) % length
        their_blocks = tl.load(TokenBlocks + theirs)
        is_skipped = tl.load(Mask + their_blocks, mask=their_blocks >= 0, other=1) == 0
        inside = is_skipped[:, None] & (columns < SIZE)[None, :]
        their_keys = tl.load(K + theirs[:, None] * key_stride + columns[None, :], mask=inside, other=0.0)
        logit = tl.sum(queries.to(tl.float32) * their_keys.to(tl.float32), 1) * scale
        risks += tl.where(is_skipped, _squared_weights(logit, lse), 0.0)
    risks = risks * (1 + _FAR * _FAR * far) + far * far * tl.minimum(own, 1.0)
    tl.store(Out + row * length + tokens, tl.where(tl.load(TokenBlocks + tokens) < 0, -1.0, risks), mask=real)


def risk(
    q: torch.Tensor, k: torch.Tensor, lse: torch.Tensor, plan: BlockPlan, offsets: torch.Tensor, scale: float
) -> torch.Tensor:
    (batch, heads, length, size), key_heads, tile = q.shape, k.shape[1], tiling(q, k)
    (q_block, k_block), (query_order, key_order) = plan.block_size, plan.orders(q, k)
    stretch, distances = reference.stretch_length(length, plan), plan.row_distances
    assert distances is not None
    stretches = triton.cdiv(length, stretch)
    keys, out = k.new_empty(batch, key_heads, stretches, padded(size)), lse.new_empty(batch, heads, length)
    blocks = [k.new_empty(batch, key_heads, count, dtype=torch.int32) for count in (stretches, length)]
    _longest_keys[stretches, key_heads, batch](
        strided(k), *shared(key_order.int()), *lengths_of(plan.key_lengths, length, q.device), keys, *blocks,
        length, stretch, k_block, size, padded(size), num_warps=8, **FUSED,
    )  # fmt: skip
    _row_risks[plan.block_mask.shape[2] * triton.cdiv(q_block, tile.rows), heads, batch](
        strided(q), strided(k), *shared(query_order.int()), *shared(plan.block_mask.view(torch.uint8), 3),
        keys, *blocks, lse.contiguous(), offsets, distances.contiguous(), distances.shape[2], out,
        heads // key_heads, length, q_block, stretches, len(offsets), float(scale),
        size, padded(size), tile.rows, tile.keys, gpu.dot_precision(q),
        num_warps=tile.warps, num_stages=tile.stages, **FUSED,
    )  # fmt: skip
    return out
