"""`RISK(q, k, lse, plan, offsets, scale)`: how much each query row may have lost by a plan, float32 `[B, N, S]`.

A row meets a few of the keys that it skipped: the longest of each stretch of ordered keys, and those of its
neighbours, the tokens (t + offset) mod S. Its risk is the sum of their squared weights, in units of the total weight
that the row did attend, whose logarithm is `lse`. Rows are in the model's order, and padding has the risk -1.

A single key that suits a row can still hide. But such a row tends to lie far from its block's mean, and to weigh its
own key highly. So the risk grows with the row's entry in the plan's `row_distances`, and with that weight.
"""

import functools
from typing import Any

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.kernels.planning.risk import cpu, npu, reference
from mindsd_kit.plan import BlockPlan


def _example(draw: SeededTensors, size: int, offsets: tuple[int, ...] = (0, 1, 140)) -> tuple[Any, ...]:
    q, k, lse = draw.normal(2, 2, 150, size), draw.normal(2, 1, 150, size), draw.normal(2, 2, 150).float() / 4
    orders, lengths = (draw.order(2, 2, 150), draw.order(2, 1, 150)), torch.tensor([150, 70], device="cpu")
    plan = BlockPlan(
        draw.flags(2, 2, 2, 8), (80, 20), *orders, lengths, 20, row_distances=draw.normal(2, 2, 160).float().exp()
    )
    return q, k, lse, plan, torch.tensor(offsets, dtype=torch.int64, device="cpu"), size**-0.5 / 2


CASE = records.like_reference(reference.risk, _example, 5e-2)
_WITHOUT_NEIGHBOURS = records.like_reference(reference.risk, functools.partial(_example, offsets=()), 5e-2)
RISK: Operator[torch.Tensor] = Operator(
    records.reference_kernel(reference.risk),
    [
        records.native_kernel(cpu.risk),
        records.triton_kernel("risk", CASE),
        records.npu_kernel(npu.risk, _WITHOUT_NEIGHBOURS, npu.limit),
    ],
)
