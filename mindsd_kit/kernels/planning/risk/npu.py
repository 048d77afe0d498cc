"""Each row's risk on Ascend. A sum of squared shares is a ratio of two totals of the fused softmax."""

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ascend import dense
from mindsd_kit.kernels.ascend.biases import attend_by_block, hiding_bias, padded_query_blocks, split_scale
from mindsd_kit.kernels.ascend.packing import packed
from mindsd_kit.kernels.ordering import reorder
from mindsd_kit.kernels.planning.risk.reference import Exposure


def limit(q: torch.Tensor, k: torch.Tensor, *_: object) -> str | None:
    return dense.limit(q, k, k)


def risk(q: torch.Tensor, k: torch.Tensor, exposure: Exposure, scale: float) -> torch.Tensor:
    blocks, tokens = padded_query_blocks(exposure.cost.shape[2]), q.shape[2]
    order = F.pad(exposure.query_order.int(), (0, blocks * exposure.q_block - tokens))
    cost = F.pad(exposure.cost, (0, 0, 0, blocks - exposure.cost.shape[2]))
    rows, (kernel_scale, factor) = packed([q], order, order.shape[2])[0], split_scale(scale)
    pair = (exposure.means * factor).to(q.dtype).expand(2, -1, -1, -1, -1)
    # Without its largest entry, a half type holds more of what matters.
    peak = exposure.log_mass.amax(dim=2, keepdim=True).nan_to_num_(neginf=0)
    log_mass, peak = (_for_each_head(x, q.shape[1]) for x in (exposure.log_mass - peak, peak))

    def log_total(log_weights: torch.Tensor, power: int) -> torch.Tensor:
        bias = (log_weights / kernel_scale).clamp_(min=hiding_bias(q.dtype)).to(q.dtype).expand_as(cost)
        return attend_by_block(rows, pair, bias.contiguous(), power * kernel_scale)[1].flatten(2)

    total = log_total(log_mass[:, :, None], 1)
    squares = log_total(cost.log().add_(log_mass[:, :, None]), 2).sub_(total, alpha=2).exp_()
    near = _near(rows.mul_(scale), k, order, exposure, cost, total.add_(peak))
    return squares.addcmul_(near, near)[..., :tokens]


def _for_each_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)


def _near(
    rows: torch.Tensor,
    k: torch.Tensor,
    order: torch.Tensor,
    exposure: Exposure,
    cost: torch.Tensor,
    total: torch.Tensor,
) -> torch.Tensor:
    """The sum over each row's neighbours of share times cost. One at a time, since each takes as much memory as Q."""
    (batch, key_heads, tokens, _), near = k.shape, torch.zeros_like(total)
    groups = exposure.groups.expand(k.shape[:3])
    for offset in exposure.offsets.to(order.dtype):
        # Query heads that share their keys go side by side.
        neighbours = ((order + offset) % tokens).expand_as(total).reshape(batch, key_heads, -1)
        logits = reorder(k, neighbours).view_as(rows).mul_(rows).sum(dim=3)
        theirs = groups.gather(2, neighbours).view(*cost.shape[:3], -1)
        part = (logits - total).sigmoid_().view_as(theirs).mul_(cost.gather(3, theirs.clamp(min=0)))
        near += part.masked_fill_(theirs < 0, 0).flatten(2)
    return near
