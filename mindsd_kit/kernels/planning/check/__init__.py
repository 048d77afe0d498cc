"""`CHECK(q, k, v, out, ranked, plan, scale, limit)`: makes rows of `out` exact until each head is within the limit.

`ranked` is int64 `[B, N, S]`: each head's tokens from the riskiest down, with padding last. The rows of `sample.py` are
computed exactly and written over `out`. Their errors decide, on the device, how many more of the ranked rows follow:
none, some or all. Rows of padding may hold anything. The plan says which keys are padding. `out` is stored as
`empty_output` makes it. The result is a `CheckedError`.
"""

from collections.abc import Callable

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import Comparison, SeededTensors
from mindsd_kit.kernels.planning.check import cpu, npu, reference
from mindsd_kit.kernels.planning.check.reference import CheckedError
from mindsd_kit.plan import BlockPlan


def _case(
    run: Callable[..., CheckedError], draw: SeededTensors, size: int, value_size: int, order_type: torch.dtype
) -> list[Comparison]:
    """Every row errs a little, and the first 40 of each second head by so much that more rows must be exact."""
    q, k, v = draw.normal(2, 2, 150, size), draw.normal(2, 1, 150, size), draw.normal(2, 1, 150, value_size)
    order, scale = draw.order(2, 1, 150).to(order_type), size**-0.5
    plan = BlockPlan(draw.flags(1, 1, 1, 1), (150, 150), None, order, torch.tensor([150, 120], device="cpu"))
    ranked, real = order.long().expand(2, 2, 150), (order.argsort() < plan.lengths(k)[:, None, None])[..., None]
    is_wrong = (ranked.argsort() < torch.tensor([[0], [40]], device="cpu"))[..., None]
    exact = reference.exact_rows(q, k, v, ranked.sort().values, plan, scale)
    out = (exact + draw.normal(*exact.shape).sign() * (is_wrong + 0.02)).to(draw.dtype)
    sent = draw.send(q, k, v, out.clone(), ranked)
    got = run(*sent, plan.to(draw.device), scale, 0.3)
    expected = reference.check(q, k, v, out, ranked, plan, scale, 0.3)
    return [*((*pair, 5e-2) for pair in zip(got, expected, strict=True)), (sent[3].cpu() * real, out * real, 0.15)]


CASE = _case
CHECK: Operator[CheckedError] = Operator(
    records.reference_kernel(reference.check),
    [
        records.native_kernel(cpu.check),
        records.triton_kernel("check", CASE),
        records.npu_kernel(npu.check, CASE, npu.limit),
    ],
    variant=lambda q, k, v, out, ranked, plan, *_: (q.shape[3], v.shape[3], records.key_order_type(plan)),
)
