"""What the Triton planning kernels share: reading a head's tokens through an order. A grid is (part, head, sample)."""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as types of its own, so only the compile-time constants have them.

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels import gpu

LOG2_E = math.log2(math.e)
FUSED: dict[str, Any] = {"enable_fp_fusion": True}  # a launch option that later Tritons turn off by default
LOWEST = tl.constexpr(-1.0e30)  # finite, so that an empty row never computes inf - inf
LARGEST = tl.constexpr(3.4028234663852886e38)
_METRIC_ROWS = tl.constexpr(32)  # at a time, so that any head size fits shared memory


def padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 32)


class RowTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def tiling(q: torch.Tensor, v: torch.Tensor) -> RowTiling:
    """For attending some rows over keys that are read through an order. On sm_90 it is the attention kernel's."""
    if q.element_size() * max(q.shape[3], v.shape[3]) > 256 or q.dtype == torch.float32:
        return RowTiling(16, 16, 4, 1)
    capability = gpu.capability(q.device)
    return RowTiling(128, 64, 8, 5) if capability == 90 else RowTiling(128, 32, 8, 3 if capability else 1)


def strided(x: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """A BNSD tensor as `head_of` takes it."""
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, x.stride()[:3]


def shared(x: torch.Tensor, axes: int = 2) -> tuple[Any, ...]:
    """A tensor, and the strides of its first axes, which are 0 where it is shared. Never specialise on those."""
    x = x.contiguous()
    return x, *(0 if x.shape[axis] == 1 else x.stride(axis) for axis in range(axes))


def lengths_of(lengths: torch.Tensor | None, tokens: int, device: torch.device) -> tuple[torch.Tensor, int]:
    """Always a tensor and its stride, so that padding needs no kernel of its own."""
    lengths = _constant(tokens, device) if lengths is None else lengths
    return lengths, 0 if len(lengths) == 1 else lengths.stride(0)


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def _constant(value: int, device: torch.device) -> torch.Tensor:
    return torch.full((1,), value, device=device)


@triton.jit
def sample_and_head():
    return tl.program_id(2).to(tl.int64), tl.program_id(1).to(tl.int64)


@triton.jit
def head_of(x, sample, head, Order):
    """The head's tokens, in the order that `Order` points at."""
    X, strides = x
    return X + sample * strides[0] + head * strides[1], strides[2], Order


@triton.jit
def gather(rows, positions, real, columns, SIZE: tl.constexpr):
    """`[*positions, columns]`, with zeros where a position is not `real` and past the head size."""
    X, stride, Order = rows
    tokens = tl.load(Order + positions, mask=real, other=0).to(tl.int64)
    pointers = X + tl.expand_dims(tokens, -1) * stride + columns
    return tl.load(pointers, mask=tl.expand_dims(real, -1) & (columns < SIZE), other=0.0)


@triton.jit
def spread(index, length, COUNT: tl.constexpr):
    """As `ordering.spread_positions`."""
    index = index.to(tl.int64)
    return ((index * 65536 + (index * 40503 + 32768) % 65536) * length // (65536 * COUNT)).to(tl.int32)


@triton.jit
def finite(x):
    """As `nan_to_num`."""
    return tl.where(x == x, tl.minimum(tl.maximum(x, -LARGEST), LARGEST), 0.0)


@triton.jit
def centred(rows, positions, real, columns, SIZE: tl.constexpr):
    """For `[groups, tokens]` positions: the means `[groups, columns]`, and the offsets `[all tokens, columns]`."""
    x = gather(rows, positions, real, columns, SIZE).to(tl.float32)
    means = tl.sum(x, 1) / tl.maximum(tl.sum(real.to(tl.float32), 1), 1.0)[:, None]
    offsets = tl.where(real[:, :, None], x - means[:, None, :], 0.0)
    return means, offsets.reshape(positions.shape[0] * positions.shape[1], columns.shape[0])


@triton.jit
def offsets_times_metric(rows, positions, real, Metric, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """`centred`'s offsets times the metric. Ten bits are enough for it, so the matrix units' tf32 is."""
    columns = tl.arange(0, PADDED)
    product = tl.zeros([positions.shape[0] * positions.shape[1], PADDED], tl.float32)
    for first in tl.range(0, SIZE, _METRIC_ROWS, num_stages=1):
        inner = first + tl.arange(0, _METRIC_ROWS)
        inside = (inner < SIZE)[:, None] & (columns < SIZE)[None, :]
        metric = tl.load(Metric + inner[:, None] + columns[None, :] * SIZE, mask=inside, other=0.0)
        product = tl.dot(centred(rows, positions, real, inner, SIZE)[1], metric, product)
    return product


@triton.jit
def empty_softmax(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The weighted values, the highest logit and the sum of the weights."""
    return tl.zeros([ROWS, COLUMNS], tl.float32), tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def absorb(state, logits, values, PRECISION: tl.constexpr):
    """Folds more keys into a running softmax. Logits are in base 2."""
    total, peak, weight = state
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision=PRECISION)
    return total, new_peak, weight * decay + tl.sum(weights, 1)
