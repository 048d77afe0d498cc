"""RainFusion 2.0: order tokens by windows, and keep the key blocks whose mean best matches the query block's."""

import math

import torch

from mindsd_kit.backends.reference import without_autocast
from mindsd_kit.config.options import RainFusionOptions
from mindsd_kit.layers.masks.arrangement import Arrangement
from mindsd_kit.layers.masks.orders import static_order
from mindsd_kit.layers.masks.request import Request
from mindsd_kit.plan import BlockPlan


def plan(request: Request, options: RainFusionOptions) -> BlockPlan:
    q, k = request.q, request.k
    tokens = Arrangement.of(
        request, static_order(request.layout.spans, options.window, options.protect_first_frame, q.device)
    )
    q_means = tokens.block_means(q, request.block_size[0]).unflatten(1, (k.shape[1], -1))
    k_means = tokens.block_means(k, request.block_size[1])[:, :, None]
    with without_autocast(q.device):
        scores = (q_means @ k_means.mT).flatten(1, 2) * request.scale

    # A softmax would not change the ranking. The stable sort settles ties, so the count is exact.
    free = tokens.free_key_blocks()
    best_first = scores.nan_to_num().masked_fill(~free, -math.inf).argsort(dim=3, descending=True, stable=True)
    within_budget = torch.arange(free.shape[3], device=q.device) < request.blocks_to_keep(free.sum(3, keepdim=True))
    chosen = torch.zeros_like(best_first, dtype=torch.bool).scatter(3, best_first, within_budget.expand_as(best_first))
    return tokens.plan(chosen)
