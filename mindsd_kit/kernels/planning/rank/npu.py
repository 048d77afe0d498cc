"""Priorities on Ascend, estimated from a quarter of the tokens and without the values.

The moments of every token would cost a third as much as the kept blocks at 480p, and gain under a tenth in error.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend.packing import group_counts, lengths_or, picked, steps
from mindsd_kit.kernels.planning.rank.block_stats import BlockStats
from mindsd_kit.kernels.planning.rank.reference import TINY, summary_gain
from mindsd_kit.plan import block_count

_STRIDE = 4
_FEWEST_SAMPLES = 8  # of a group


class _Sample(NamedTuple):
    positions: torch.Tensor  # [B or 1, 1, groups · size]; none is padding
    size: int
    log_counts: torch.Tensor  # [B or 1, 1, 1, groups]


def rank(q: torch.Tensor, stats: BlockStats, scale: float) -> tuple[torch.Tensor, torch.Tensor | None]:
    k, plan, group = stats.k, stats.plan, stats.group
    (batch, heads), (q_block, k_block) = q.shape[:2], plan.block_size
    q_blocks, k_blocks = block_count(q.shape[2], q_block), block_count(k.shape[2], k_block)
    rows = _sample(lengths_or(q.shape[2], plan.key_lengths, q.device), q_blocks * q_block, q_block)
    columns = _sample(lengths_or(k.shape[2], plan.key_lengths, q.device), k_blocks * k_block, group)
    queries = picked(q, plan.query_order, rows.positions).unflatten(2, (-1, rows.size)).mean(3, dtype=torch.float32)
    keys = picked(k, plan.key_order, columns.positions).float().unflatten(2, (-1, columns.size))
    means = keys.mean(dim=3, keepdim=True)

    log_mass, variances = columns.log_counts.expand(batch, k.shape[1], -1, -1), None
    if stats.key_metric is not None:
        zero = steps(0, 1, 1, q.device, torch.float32)
        keys, metric = keys.sub_(means).flatten(2, 3).flatten(0, 1), stats.key_metric.flatten(0, 1)
        unbiased = (group - 1) / group / max(columns.size - 1, 1)
        squares = torch.baddbmm(zero, keys, metric, beta=0, alpha=unbiased).mul_(keys)
        variances = squares.view(batch, k.shape[1], 1, means.shape[2], -1).sum(dim=4).clamp_(min=TINY)
        # The reference's hidden log mass is Huber's function of the standard deviation.
        hidden = F.smooth_l1_loss(variances.sqrt(), zero.expand_as(variances), reduction="none", beta=2)
        log_mass = torch.add(log_mass, hidden, alpha=2)
    # Query heads that share their keys go side by side.
    side_by_side = queries.view(batch * k.shape[1], -1, q.shape[3])
    logits = torch.baddbmm(log_mass.flatten(0, 1), side_by_side, means[:, :, :, 0].flatten(0, 1).mT, alpha=scale)
    mass = logits.softmax(dim=2)
    priority = (mass if variances is None else mass.mul_(variances.flatten(0, 1))).view(
        batch, heads, q_blocks, k_blocks, -1
    )
    priority = (priority.sum(dim=4) if group < k_block else priority[..., 0]).nan_to_num_()
    return priority, None if variances is None else summary_gain(variances[:, :, 0, : block_count(k.shape[2], group)])


@derived
def _sample(lengths: torch.Tensor, padded: int, group: int) -> _Sample:
    size, device = min(max(group // _STRIDE, _FEWEST_SAMPLES), group), lengths.device
    counts = group_counts(lengths, padded, group)
    within = (steps(1, 2 * size, 2, device) * counts).int() // (2 * size)
    positions = steps(0, padded, group, device)[:, None] + within
    last = (lengths - 1).clamp(min=0)[:, None, None]
    return _Sample(positions.flatten(2).minimum(last), size, counts.float().log().mT)
