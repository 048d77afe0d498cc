"""The probe in native code: the attention kernel, summing each block into the bin of its level."""

from dataclasses import replace

import torch

from mindsd_kit.errors import ArgumentError
from mindsd_kit.kernels import native
from mindsd_kit.kernels.attention.cpu import describe_call
from mindsd_kit.kernels.attention.execute import check_qkv
from mindsd_kit.kernels.planning.probe.reference import outputs_of
from mindsd_kit.plan import BlockPlan


def probe(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, entry: torch.Tensor, plan: BlockPlan, levels: int, scale: float
) -> torch.Tensor:
    check_qkv(q, k, v)
    plan = replace(plan, block_mask=entry.view(torch.bool), block_size=(1, plan.block_size[1]), query_order=None)
    plan = plan.with_long_orders()
    plan.check_fits(q, k)
    if not 0 < levels < 256:
        raise ArgumentError(f"levels={levels} must be from 1 to 255")
    bins = q.new_empty(*q.shape[:3], levels * (v.shape[3] + 1), dtype=torch.float32)
    call = describe_call(q, k, v, plan, scale, bins)
    call.levels = levels
    native.run(call)
    return outputs_of(bins.unflatten(3, (levels, -1)).cumsum_(dim=3))
