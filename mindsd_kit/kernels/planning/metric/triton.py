"""The metric in one launch. A program makes a strip of one head's matrix."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels.planning.metric import reference
from mindsd_kit.kernels.triton_rows import (
    FUSED,
    finite,
    gather,
    head_of,
    padded,
    sample_and_head,
    shared,
    spread,
    strided,
)

_SAMPLES = tl.constexpr(reference.SAMPLES)
_STRIP = tl.constexpr(32)


@triton.jit(do_not_specialize=["order_stride", "count_stride", "pooled", "centred"])
def _second_moment(
    x,
    Order, order_stride,
    Count, count_stride,
    Out,  # [B, heads, SIZE, SIZE]
    pooled, centred, factor,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    count = tl.load(Count + sample * count_stride)
    strip, columns, lanes = tl.program_id(0) * _STRIP + tl.arange(0, _STRIP), tl.arange(0, PADDED), tl.arange(0, 32)
    total = tl.zeros([_STRIP, PADDED], tl.float32)
    for member in range(pooled):
        rows = head_of(x, sample, head * pooled + member, Order + sample * order_stride)
        strip_mean, mean = tl.zeros([_STRIP], tl.float32), tl.zeros([PADDED], tl.float32)
        for first in range(0, centred * _SAMPLES, 32):
            drawn = spread(first + lanes, count, _SAMPLES)
            strip_mean += tl.sum(gather(rows, drawn, lanes >= 0, strip, SIZE).to(tl.float32), 0) / _SAMPLES
            mean += tl.sum(gather(rows, drawn, lanes >= 0, columns, SIZE).to(tl.float32), 0) / _SAMPLES
        for first in range(0, _SAMPLES, 32):
            drawn = spread(first + lanes, count, _SAMPLES)
            left = gather(rows, drawn, lanes >= 0, strip, SIZE).to(tl.float32) - strip_mean[None, :]  # [32, strip]
            right = gather(rows, drawn, lanes >= 0, columns, SIZE).to(tl.float32) - mean[None, :]  # [32, PADDED]
            total = tl.dot(tl.trans(left), right, total)
    Out += ((sample * tl.num_programs(1) + head) * SIZE + strip[:, None]) * SIZE + columns[None, :]
    tl.store(Out, finite(total * factor), mask=(strip < SIZE)[:, None] & (columns < SIZE)[None, :])


def metric(
    x: torch.Tensor, order: torch.Tensor, count: torch.Tensor, heads: int, centred: bool, scale: float
) -> torch.Tensor:
    size, pooled = x.shape[3], x.shape[1] // heads
    out = x.new_empty(len(x), heads, size, size, dtype=torch.float32)
    _second_moment[triton.cdiv(size, _STRIP.value), heads, len(x)](
        strided(x), *shared(order, 1), *shared(count, 1), out,
        pooled, int(centred), scale**2 / (pooled * reference.SAMPLES), size, padded(size), num_stages=2, **FUSED,
    )  # fmt: skip
    return out
