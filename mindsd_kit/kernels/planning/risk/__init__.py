"""`RISK(q, k, exposure, scale)`: the squared error to expect in every query row, float32 `[B, N, S]`, by position.

A row takes a softmax over the groups of keys. Each group adds the square of its share times its cost. The row's
neighbours in the sequence may weigh far more than their groups show, so it also meets their keys themselves: each has
the share that it would take from that softmax, and the square of the sum of those, times their groups' costs, is added.
"""

from typing import Any

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import Sampler
from mindsd_kit.kernels.planning.risk import cpu, npu, reference
from mindsd_kit.kernels.planning.risk.reference import Exposure


def _example(draw: Sampler, size: int) -> tuple[Any, ...]:
    q, k, means = draw.normal(2, 2, 150, size), draw.normal(2, 1, 150, size), draw.normal(2, 1, 75, size).float()
    log_mass = draw.normal(2, 1, 75).float().masked_fill(torch.arange(75, device="cpu") > 70, -torch.inf)
    groups = draw.order(2, 1, 150).int() // 2
    cost, groups = draw.normal(2, 2, 2, 75).float().abs(), groups.masked_fill(groups > 70, -1)
    offsets = torch.tensor([0, 1, 140], device="cpu")
    return q, k, Exposure(draw.order(2, 2, 150).int(), 80, means, log_mass, cost, groups, offsets), size**-0.5


CASE = records.like_reference(reference.risk, _example, 5e-2)
RISK: Operator[torch.Tensor] = Operator(
    records.reference_kernel(reference.risk),
    [
        records.native_kernel(cpu.risk),
        records.triton_kernel("risk", CASE),
        records.npu_kernel(npu.risk, CASE, npu.limit),
    ],
)
