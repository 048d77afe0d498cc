"""Moments in one launch, which reads each token once from memory."""

# mypy: disallow-untyped-defs=False

import torch
import triton
import triton.language as tl

from mindsd_kit.kernels.planning.moments.reference import Moments
from mindsd_kit.kernels.triton_rows import (
    FUSED,
    centred,
    head_of,
    lengths_of,
    offsets_times_metric,
    padded,
    sample_and_head,
    shared,
    strided,
)

_ELEMENTS = 128 * 128  # that a program holds. Several groups share one reading of the metric.


@triton.jit(do_not_specialize=["order_batch_stride", "order_head_stride", "lengths_stride", "groups", "group"])
def _moments(
    x,
    Order, order_batch_stride, order_head_stride,
    Lengths, lengths_stride,
    Metric,  # or None
    Means, Variances, Distances,
    groups, group,
    SIZE: tl.constexpr, PADDED: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    sample, head = sample_and_head()
    row, columns, lanes = sample * tl.num_programs(1) + head, tl.arange(0, PADDED), tl.arange(0, SPAN)[None, :]
    rows = head_of(x, sample, head, Order + sample * order_batch_stride + head * order_head_stride)
    mine = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    positions = mine[:, None] * group + lanes  # [GROUPS, SPAN]
    real = (lanes < group) & (positions < tl.load(Lengths + sample * lengths_stride))

    if Metric is not None:
        weighted = offsets_times_metric(rows, positions, real, Metric + row * SIZE * SIZE, SIZE, PADDED)
    means, offsets = centred(rows, positions, real, columns, SIZE)
    if Metric is None:
        weighted = offsets
    distances = tl.abs(tl.sum(weighted * offsets, 1)).reshape(GROUPS, SPAN)  # Rounding can cross 0.
    variances = tl.sum(distances, 1) / tl.maximum(tl.sum(real.to(tl.float32), 1), 1.0)

    at, exists = row * groups + mine, mine < groups
    tl.store(Means + at[:, None] * SIZE + columns[None, :], means, mask=exists[:, None] & (columns < SIZE)[None, :])
    tl.store(Variances + at, variances, mask=exists)
    tl.store(Distances + at[:, None] * group + lanes, distances, mask=exists[:, None] & (lanes < group))


def moments(
    x: torch.Tensor, order: torch.Tensor, lengths: torch.Tensor | None, group: int, metric: torch.Tensor | None
) -> Moments:
    batch, heads, tokens, size = x.shape
    groups, span = triton.cdiv(tokens, group), triton.next_power_of_2(group)
    together = max(min(_ELEMENTS // padded(size), 128) // span, 1)
    out = Moments(*(x.new_empty(batch, heads, groups, *last, dtype=torch.float32) for last in ([size], [], [group])))
    _moments[triton.cdiv(groups, together), heads, batch](
        strided(x), *shared(order), *lengths_of(lengths, tokens, x.device),
        None if metric is None else metric.contiguous(), *out,
        groups, group, size, padded(size), together, span, num_warps=8, **FUSED,
    )  # fmt: skip
    return out
