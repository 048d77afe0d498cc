"""`CHECK(q, k, v, out, tokens, weights, plan, scale)`: makes a few rows of `out` exact, and estimates the error left.

`tokens` is int64 `[B, N, rows]`, distinct within a head. A row's weight w is how many rows it stands for, itself
included. A row of weight 0 may hold anything, and is left alone. The result is float32 `[B, N]`: the root of
Σ (w − 1)·‖out − exact‖² / Σ w·‖exact‖². The plan says which keys are padding, and a kernel may use its `probed` rows.
"""

from collections.abc import Callable

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import Comparison, Sampler
from mindsd_kit.kernels.planning.check import cpu, npu, reference
from mindsd_kit.plan import BlockPlan


def _case(
    run: Callable[..., torch.Tensor], draw: Sampler, size: int, value_size: int, order_type: torch.dtype
) -> list[Comparison]:
    q, k, v = draw.normal(2, 2, 150, size), draw.normal(2, 1, 150, size), draw.normal(2, 1, 150, value_size)
    lengths = torch.tensor([150, 70], device="cpu")
    plan = BlockPlan(draw.flags(1, 1, 1, 1), (150, 150), None, draw.order(2, 1, 150).to(order_type), lengths)
    rows = draw.order(2, 2, 150)[..., :9], (draw.normal(2, 2, 9).float().abs() * 3).ceil()
    out, scale = draw.normal(2, 2, 150, value_size) / 4, 1.5 * size**-0.5
    sent = draw.send(q, k, v, out.clone(), *rows)
    error = run(*sent, plan.to(draw.device), scale)
    return [(error, reference.check(q, k, v, out, *rows, plan, scale), 2e-2), (sent[3], out, 2e-2)]


CASE = _case
CHECK: Operator[torch.Tensor] = Operator(
    records.reference_kernel(reference.check),
    [
        records.native_kernel(cpu.check),
        records.triton_kernel("check", CASE),
        records.npu_kernel(npu.check, CASE, npu.limit),
    ],
    variant=lambda q, k, v, out, tokens, weights, plan, scale: (q.shape[3], v.shape[3], records.key_order_type(plan)),
)
