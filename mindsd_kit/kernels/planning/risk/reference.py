"""Each row's risk in plain torch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import reorder
from mindsd_kit.kernels.parts import elements_at_once, in_parts


class Exposure(NamedTuple):
    """What query rows stand to lose. An order or the groups may be shared by the samples or the heads."""

    query_order: torch.Tensor  # [B, N, S]
    q_block: int
    means: torch.Tensor  # float32 [B, key heads, groups, D]
    log_mass: torch.Tensor  # float32 [B, key heads, groups]: added to the logits of the means
    cost: torch.Tensor  # float32 [B, N, query blocks, groups]
    groups: torch.Tensor  # [B, key heads, S]: each token's, and -1 for padding
    offsets: torch.Tensor  # int64, from 0 to S - 1: token t's neighbours are (t + offset) mod S

    def to(self, device: torch.device) -> "Exposure":
        return Exposure._make(x.to(device) if isinstance(x, torch.Tensor) else x for x in self)


def risk(q: torch.Tensor, k: torch.Tensor, exposure: Exposure, scale: float) -> torch.Tensor:
    query_order, q_block, means, log_mass, cost, groups, offsets = exposure
    tokens, sharing = q.shape[2], q.shape[1] // k.shape[1]
    width = max(means.shape[2], len(offsets) * q.shape[3])

    def of_part(*part: Any) -> torch.Tensor:
        q, k, order, means, log_mass, cost, groups = part
        heads = q.shape[1]
        step = max(4 * elements_at_once(q.device) // (heads * q_block * width), 1)
        order = F.pad(order, (0, -tokens % q_block)).expand(1, heads, -1)
        groups, results = groups.expand(k.shape[:3]), []
        for first in range(0, cost.shape[2], step):
            mine, costs = order[:, :, first * q_block : (first + step) * q_block], cost[0, :, first : first + step]
            # Query heads that share their keys go side by side.
            rows = reorder(q, mine).float().mul_(scale).reshape(k.shape[1], -1, q.shape[3])
            logits = torch.baddbmm(log_mass[0, :, None], rows, means[0].mT)
            peak = logits.amax(dim=2, keepdim=True)
            weights = logits.sub_(peak).clamp_(min=-40).exp_()  # Lower ones have subnormal squares, which are slow.
            total = weights.sum(dim=2, keepdim=True)
            squares = weights.square_().view(*costs.shape[:2], q_block, -1) @ costs.square()[..., None]

            neighbours = ((mine[..., None] + offsets) % tokens).reshape(1, k.shape[1], -1)
            keys = reorder(k, neighbours).float().view(*rows.shape[:2], len(offsets), -1)
            shares = (keys.mul_(rows[:, :, None]).sum(dim=3) - peak - total.log()).sigmoid_()
            theirs = groups.gather(2, neighbours).view(*costs.shape[:2], -1).long()
            near = torch.where(theirs >= 0, shares.view_as(theirs) * costs.gather(2, theirs.clamp(min=0)), 0)
            near = near.view(shares.shape).sum(dim=2, keepdim=True)
            results.append((squares.view_as(total) / total.square() + near.square()).view(1, heads, -1))
        return torch.cat(results, dim=2)[..., :tokens]

    return in_parts(of_part, (q, k, query_order, means, log_mass, cost, groups), k.shape[1], sharing * tokens * width)
