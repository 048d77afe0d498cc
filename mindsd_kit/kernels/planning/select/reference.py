"""Selection in plain torch."""

import math
from fractions import Fraction

import torch

from mindsd_kit.kernels.parts import in_parts


def select(
    scores: torch.Tensor,
    fixed: torch.Tensor,
    lengths: torch.Tensor | None,
    k_block: int,
    share: Fraction,
    threshold: torch.Tensor | None,
) -> torch.Tensor:
    def of_part(
        scores: torch.Tensor, mask: torch.Tensor, length: torch.Tensor | None, threshold: torch.Tensor | None
    ) -> torch.Tensor:
        scores = scores.nan_to_num()
        real = None if length is None else torch.arange(scores.shape[3], device=scores.device) * k_block < length
        if share:
            mask = mask | _best(scores, ~mask if real is None else ~mask & real, share)
        if threshold is not None:
            mask = mask | (scores >= threshold)
        return (mask if real is None else mask & real).expand_as(scores)

    return in_parts(of_part, (scores, fixed, lengths, threshold), scores.shape[1], 4 * math.prod(scores.shape[2:]))


def _best(scores: torch.Tensor, free: torch.Tensor, share: Fraction) -> torch.Tensor:
    budget = (free.sum(dim=3, keepdim=True) * share.numerator + share.denominator - 1) // share.denominator
    scores = torch.where(free, scores, -math.inf)
    ranked = scores.topk(math.ceil(share * free.shape[3]), dim=3).values
    lowest = ranked.take_along_dim((budget - 1).clamp(min=0), dim=3)
    above, tied = scores > lowest, (scores == lowest) & free
    return above | (tied & (tied.cumsum(dim=3, dtype=torch.int32) <= budget - above.sum(dim=3, keepdim=True)))
