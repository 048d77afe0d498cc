"""Priorities in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.parts import in_parts
from mindsd_kit.kernels.planning.moments.reference import group_counts
from mindsd_kit.kernels.planning.rank.block_stats import BlockStats

TINY = 1e-30
GAIN_RATE, MOST_GAIN = 0.25, 0.5


def rank(q: torch.Tensor, stats: BlockStats, scale: float) -> tuple[torch.Tensor, torch.Tensor | None]:
    query_means, keys, values, summarised = (
        stats.queries.means,
        stats.keys,
        stats.values,
        stats.key_metric is not None,
    )
    lengths, tokens, k_block = stats.plan.key_lengths, stats.k.shape[2], stats.plan.block_size[1]
    (_, key_heads, groups, group), rows = keys.distances.shape, query_means.shape[2]
    ratio = k_block // group

    def of_part(*part: Any) -> torch.Tensor:
        own: list[Any] = [x if x is None else x[0] for x in part]
        queries, counts, means, variances, value_means, value_variances = own
        # A summary errs by as much as it weighs, times how unlike each other its keys are.
        variances = variances.clamp(min=TINY)[:, None]
        log_mass = counts.float().log() + (_hidden_log_mass(variances) if summarised else 0)
        # Query heads that share their keys go side by side.
        side_by_side = queries.unflatten(0, (len(means), -1)).flatten(1, 2)
        mass = torch.baddbmm(log_mass, side_by_side, means.mT, alpha=scale).softmax(dim=2)
        if value_means is not None:
            mass *= _distance_from_output(mass, value_means, value_variances)
        priority = (mass.mul_(variances) if summarised else mass).nan_to_num_().view(1, len(queries), rows, groups)
        return priority if ratio == 1 else F.pad(priority, (0, -groups % ratio)).unflatten(3, (-1, ratio)).sum(dim=4)

    counts = group_counts(lengths, tokens, group, query_means.device)
    tensors = (query_means, counts, *keys[:2], *(values[:2] if values else (None, None)))
    priority = in_parts(of_part, tensors, key_heads, 4 * query_means.shape[1] // key_heads * rows * groups)
    return priority, summary_gain(keys.variances) if summarised else None


def summary_gain(variances: torch.Tensor) -> torch.Tensor:
    """A group weighs more than its mean key says, by half the variance of its logits if those are normal.

    But the variance is a mean over all queries, and one query may see far less. Half as much, and never
    more than 0.5, did best on captured attention.
    """
    return variances.nan_to_num().mul_(GAIN_RATE).clamp_(0, MOST_GAIN)


def _hidden_log_mass(variance: torch.Tensor) -> torch.Tensor:
    """How much more a group weighs than its mean key suggests: as for normal logits, until one key dominates."""
    return torch.where(variance < 4, variance / 2, 2 * variance.sqrt() - 2)


def _distance_from_output(mass: torch.Tensor, means: torch.Tensor, variances: torch.Tensor) -> torch.Tensor:
    """The RMS distance of each group's values from each query block's rough output. A close group cannot move it."""
    means = means - means[:, :1]  # A common offset would cancel badly.
    outputs = mass @ means
    own = (means.square().sum(dim=2) + variances)[:, None]
    squares = torch.baddbmm(own, outputs, means.mT, alpha=-2).add_(outputs.square().sum(dim=2, keepdim=True))
    return squares.clamp_(min=TINY).sqrt_()
