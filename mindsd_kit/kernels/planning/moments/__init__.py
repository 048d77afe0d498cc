"""`MOMENTS(x, order, lengths, group, metric)`: means and spreads of consecutive groups of ordered tokens.

Only the first `lengths` tokens of `order` count, or all with None. `metric` is None, or float32 `[B, N, D, D]`.
"""

from typing import Any

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.kernels.planning.moments import cpu, npu, reference
from mindsd_kit.kernels.planning.moments.reference import Moments

_MAX_GROUP = 256


def _example(draw: SeededTensors, size: int, has_metric: bool, group: int, order_type: torch.dtype) -> tuple[Any, ...]:
    root, lengths = draw.normal(2, 2, size, size).float(), torch.tensor([150, 70], device="cpu")
    order = draw.order(2, 2, 150).to(order_type)
    return draw.normal(2, 2, 150, size), order, lengths, group, root @ root.mT if has_metric else None


def _limit(x: torch.Tensor, order: torch.Tensor, lengths: object, group: int, metric: object) -> str | None:
    return f"it takes blocks up to {_MAX_GROUP}, not {group}" if group > _MAX_GROUP else records.head_size_limit(x)


CASE = records.like_reference(reference.moments, _example, 1e-2)
MOMENTS: Operator[Moments] = Operator(
    records.reference_kernel(reference.moments),
    [
        records.native_kernel(cpu.moments),
        records.triton_kernel("moments", CASE, _limit),
        records.npu_kernel(npu.moments, CASE),
    ],
    variant=lambda x, order, lengths, group, metric: (x.shape[3], metric is not None, group, order.dtype),
)
