"""`GROUP(x, metric, order, count, most, size)`: sorts tokens into full groups of `size` similar ones.

It halves them at the median of their principal axis, again and again, and returns `[B, N, S]`: for each head,
`order` with its first `count` tokens rearranged. `count` is `[B or 1]`, and `most` a bound on it that the host knows.
`metric` is float32 `[B, a divisor of N, D, D]`: a difference d between tokens has the squared length dᵀ·metric·d.
"""

from collections.abc import Callable

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import Comparison, SeededTensors
from mindsd_kit.kernels.planning.group import cpu, npu, reference


def case(run: Callable[..., torch.Tensor], draw: SeededTensors, size: int) -> list[Comparison]:
    """Tokens at three points of a line must part by point, and those past the count must stay."""
    tokens, free, group = 1200, 1152, 384
    order = draw.order(2, 1, tokens)
    point = torch.zeros_like(order).scatter(2, order, (torch.arange(tokens, device="cpu") % 3).expand_as(order))
    x = (point[..., None] * (draw.normal(2, 2, 1, size).abs() + 1)).to(draw.dtype)
    metric = torch.eye(size, device="cpu", dtype=torch.float32).expand(2, 1, -1, -1)
    got = run(*draw.send(x, metric, order, torch.tensor([free], device="cpu")), free + 9, group).cpu().long()
    points = point.expand_as(got).gather(2, got.clamp(0, tokens - 1))[:, :, :free].unflatten(2, (3, group))
    return [
        (points.amax(dim=3) - points.amin(dim=3) + 1, torch.ones_like(points[..., 0]), 0.0),
        (got.sort().values, order.sort().values.expand_as(got), 0.0),
        (got[:, :, free:], order[:, :, free:].expand(-1, 2, -1), 0.0),
    ]


GROUP: Operator[torch.Tensor] = Operator(
    records.reference_kernel(reference.group),
    [records.native_kernel(cpu.group), records.triton_kernel("group", case), records.npu_kernel(npu.group, case)],
)
