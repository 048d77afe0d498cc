"""The method that skips nothing."""

import torch

from mindsd_kit.config.options import Options
from mindsd_kit.layers.masks.arrangement import Arrangement
from mindsd_kit.layers.masks.orders import StaticOrder
from mindsd_kit.layers.masks.request import Request
from mindsd_kit.plan import BlockPlan


def plan(request: Request, options: Options) -> BlockPlan:
    order = torch.arange(request.layout.length, device=request.q.device)
    everything = torch.ones_like(order, dtype=torch.bool)
    return Arrangement.of(request, StaticOrder(order, everything)).plan(everything[:1])
