"""Selection on Ascend: one stable sort, and a scatter of the best."""

import math
from fractions import Fraction
from typing import NamedTuple

import torch

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend.packing import steps


class _Choice(NamedTuple):
    real: torch.Tensor | None
    taken: torch.Tensor  # fixed or padding
    within_budget: torch.Tensor  # by rank, as far as any row's budget could reach


def select(
    scores: torch.Tensor,
    fixed: torch.Tensor,
    lengths: torch.Tensor | None,
    k_block: int,
    share: Fraction,
    threshold: torch.Tensor | None,
) -> torch.Tensor:
    choice, scores = _choice(fixed, lengths, k_block, share), scores.nan_to_num()
    if threshold is None:
        mask = fixed.expand_as(scores).clone(memory_format=torch.contiguous_format)
    else:
        mask = (scores >= threshold).logical_or_(fixed)
    if share:
        ranked = scores.masked_fill_(choice.taken, -math.inf).sort(dim=3, descending=True, stable=True).indices
        # Ranks past a row's budget name its best block again. If it has none to choose, that is fixed or padding.
        best = torch.where(choice.within_budget, ranked[..., : choice.within_budget.shape[3]], ranked[..., :1])
        mask.view(torch.int8).scatter_(3, best, 1)
    return mask if choice.real is None else mask.logical_and_(choice.real)


@derived
def _choice(fixed: torch.Tensor, lengths: torch.Tensor | None, k_block: int, share: Fraction) -> _Choice:
    blocks, device = fixed.shape[3], fixed.device
    real = None if lengths is None else steps(0, blocks * k_block, k_block, device) < lengths[:, None, None, None]
    taken = fixed.clone() if real is None else fixed | ~real
    free = blocks - taken.sum(dim=3, keepdim=True)
    ranks = steps(0, math.ceil(share * blocks) * share.denominator, share.denominator, device)
    return _Choice(real, taken, ranks < free * share.numerator)
