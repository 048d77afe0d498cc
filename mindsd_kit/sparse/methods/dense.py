"""The method that skips nothing."""

import torch

from mindsd_kit.config.options import Options
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.arrangement import Arrangement
from mindsd_kit.sparse.planning.orders import StaticOrder
from mindsd_kit.sparse.planning.request import PlanRequest


def plan(request: PlanRequest, options: Options | None) -> BlockPlan:
    order = torch.arange(request.layout.length, device=request.q.device)
    everything = torch.ones_like(order, dtype=torch.bool)
    return Arrangement.of(request, StaticOrder(order, everything)).plan(everything[:1])
