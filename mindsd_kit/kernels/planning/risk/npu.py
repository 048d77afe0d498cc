"""Each row's risk on Ascend: a sum of squared weights is the total of a fused softmax at twice the scale.

The neighbours are left out. Each would take as many bytes as all of Q, several times over.
"""

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ascend import dense
from mindsd_kit.kernels.ascend.biases import attend_by_block, hiding_bias, padded_query_blocks, split_scale
from mindsd_kit.kernels.ascend.packing import packed
from mindsd_kit.kernels.ordering import inverse
from mindsd_kit.kernels.planning.risk.reference import HIGHEST_LOG, key_blocks, longest_keys, with_distances
from mindsd_kit.plan import BlockPlan


def limit(q: torch.Tensor, k: torch.Tensor, *_: object) -> str | None:
    return dense.limit(q, k, k)


def risk(
    q: torch.Tensor, k: torch.Tensor, lse: torch.Tensor, plan: BlockPlan, offsets: torch.Tensor, scale: float
) -> torch.Tensor:
    (keys, skipped), (kernel_scale, factor) = longest_keys(q, k, plan), split_scale(2 * scale)
    bias, blocks = (~skipped).to(q.dtype).mul_(hiding_bias(q.dtype)), padded_query_blocks(skipped.shape[2])
    bias = bias if blocks == bias.shape[2] else F.pad(bias, (0, 0, 0, blocks - bias.shape[2]))
    order, pair = plan.orders(q, k)[0], (keys if factor == 1 else keys * factor).expand(2, -1, -1, -1, -1)
    totals = attend_by_block(packed([q], order, blocks * plan.block_size[0])[0], pair, bias, kernel_scale)[1].flatten(2)
    risks = totals.gather(2, inverse(order).long().expand_as(lse)).sub_(lse, alpha=2).clamp_(max=HIGHEST_LOG).exp_()
    risks = with_distances(risks, q, k, lse, plan, scale)
    if plan.key_lengths is not None:
        risks.unflatten(1, (k.shape[1], -1)).masked_fill_(key_blocks(q, k, plan)[:, :, None] < 0, -1)
    return risks
