"""Statistics of a part's blocks, and from them, how much skipping each block would cost."""

from typing import NamedTuple

import torch

from mindsd_kit.layers.masks.arrangement import in_blocks
from mindsd_kit.layers.masks.parts import ordered_slices, slice_length
from mindsd_kit.layers.masks.request import Request
from mindsd_kit.plan import BlockPlan

_TINY = 1e-30


class Moments(NamedTuple):
    """Of consecutive groups of ordered tokens. Padding does not count."""

    means: torch.Tensor  # [heads, groups, D]
    distances: torch.Tensor  # [heads, groups, group]: squared, from the group's mean
    counts: torch.Tensor  # [heads, groups]

    @classmethod
    def of(
        cls,
        request: Request,
        x: torch.Tensor,
        order: torch.Tensor | None,
        group: int,
        metric: torch.Tensor | None = None,
    ) -> "Moments":
        slices = []
        for rows, real in ordered_slices(x, order, request.layout.key_mask, group, slice_length(x, group)):
            counts = rows.new_full(rows.shape[:2], group) if real is None else real.sum(dim=(2, 3)).float()
            means = rows.sum(dim=2) / counts.clamp(min=1)[..., None]
            rows -= means[:, :, None]
            weighted = rows if metric is None else (rows.flatten(1, 2) @ metric[0]).view_as(rows)
            distances = weighted.mul_(rows).sum(dim=3)
            distances = distances if real is None else distances * real[..., 0]
            slices.append((means, distances, counts.expand(rows.shape[:2])))
        return cls(*(torch.cat(field, dim=1) for field in zip(*slices, strict=True)))

    @property
    def variances(self) -> torch.Tensor:
        return (self.distances.sum(dim=2) / self.counts.clamp(min=1)).clamp(min=_TINY)


class Survey(NamedTuple):
    queries: Moments  # by block
    keys: Moments  # by summary, or by block if the plan has no summaries
    values: Moments
    priority: torch.Tensor  # [heads, query blocks, key blocks]: grows with the error of skipping the block

    @classmethod
    def of(cls, request: Request, plan: BlockPlan, key_metric: torch.Tensor | None = None) -> "Survey":
        """Under `key_metric`, the variance of a group of keys is that of its logits."""
        q_block, k_block = plan.block_size
        group = plan.summary_size or k_block
        queries = Moments.of(request, request.q, plan.query_order, q_block)
        keys = Moments.of(request, request.k, plan.key_order, group, key_metric)
        values = keys if request.v is None else Moments.of(request, request.v, plan.key_order, group)

        # A summary errs by as much as it weighs, times how unlike each other its keys are.
        log_mass, unlikeness = keys.counts.log(), torch.ones_like(keys.counts)
        if key_metric is not None:
            log_mass, unlikeness = log_mass + _hidden_log_mass(keys.variances), keys.variances
        # Query heads that share their keys go side by side.
        query_means = queries.means.unflatten(0, (len(log_mass), -1)).flatten(1, 2)
        mass = torch.baddbmm(log_mass[:, None], query_means, keys.means.mT, alpha=request.scale).softmax(dim=2)
        if request.v is not None:
            mass *= _distance_from_output(mass, values)
        priority = mass.mul_(unlikeness[:, None]).nan_to_num_().view(*queries.counts.shape, -1)
        if group < k_block:
            priority = in_blocks(priority, k_block // group).sum(dim=3)
        return cls(queries, keys, values, priority)


def _hidden_log_mass(variance: torch.Tensor) -> torch.Tensor:
    """How much more a group weighs than its mean key suggests: as for normal logits, until one key dominates."""
    return torch.where(variance < 4, variance / 2, 2 * variance.sqrt() - 2)


def _distance_from_output(mass: torch.Tensor, values: Moments) -> torch.Tensor:
    """The RMS distance of each group's values from each query block's rough output. A close group cannot move it."""
    means = values.means - values.means[:, :1]  # A common offset would cancel badly.
    outputs = mass @ means
    own = (means.square().sum(dim=2) + values.variances)[:, None]
    squares = torch.baddbmm(own, outputs, means.mT, alpha=-2).add_(outputs.square().sum(dim=2, keepdim=True))
    return squares.clamp_(min=_TINY).sqrt_()
