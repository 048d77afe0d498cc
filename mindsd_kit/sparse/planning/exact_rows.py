"""Which query rows a head computes exactly: those most at risk, and a weighted sample of the others.

A few rows carry most of a head's error, and a sample alone would miss them. So every row gets a score.
"""

import math

import torch

from mindsd_kit.kernels.ordering import constant, gather_flags, inverse
from mindsd_kit.kernels.planning.rank import BlockStats
from mindsd_kit.kernels.planning.risk import RISK, Exposure
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.request import Request

_RISKY_SHARE, _MORE_RISKY = 0.015, 20  # At 32,760 tokens all exact rows then fit five tiles of 128.
_UNIFORM_SHARE = 0.2  # of the sample, drawn without regard to risk
_TINY = 1e-30


def row_counts(tokens: int) -> tuple[int, int]:
    """How many rows are exact for their risk, and how many are drawn."""
    risky = min(int(_RISKY_SHARE * tokens) + _MORE_RISKY, tokens // 2)
    return risky, min(64 if tokens < 8192 else 128, tokens - risky)


def row_scores(request: Request, stats: BlockStats, plan: BlockPlan, exposed: torch.Tensor) -> torch.Tensor:
    """`[B, N, S]`, by position: about in proportion to each row's squared error, and infinite where that is unknown.

    `exposed` is shaped as the priorities: from 0 for a block that is kept to 1 for one that will surely be skipped.
    """
    q, k, group = request.q, request.k, stats.group
    query_order, key_order = plan.orders(q, k)
    keys, lengths = stats.keys, plan.lengths(k)[:, None, None]
    log_mass = plan.keys_per(group, k)[:, None].float().log() + (0 if plan.summary_gain is None else plan.summary_gain)
    by_group = exposed[..., None].expand(*exposed.shape, plan.block_size[1] // group).flatten(3)
    by_group = by_group[..., : keys.means.shape[2]].unflatten(1, (k.shape[1], -1))
    cost = (by_group * _group_costs(stats)[:, :, None, None]).flatten(1, 2)
    places = inverse(key_order)
    exposure = Exposure(
        query_order,
        plan.block_size[0],
        keys.means,
        log_mass.expand_as(keys.variances),
        cost,
        torch.where(places < lengths, places // group, -1),
        _neighbours(request.layout.first_grid()[1], q.shape[2], q.device),
    )
    # Summaries hide a single key that suits a row. But such a row tends to lie far from its block's mean.
    far = (stats.queries.distances * exposed.amax(dim=3, keepdim=True).ceil()).flatten(2)[..., : q.shape[2]]
    terms = torch.stack([request.run(RISK, q, k, exposure, request.scale), far])
    terms = torch.where(torch.arange(q.shape[2], device=q.device) < lengths, terms, 0)
    unknown = ~(terms[0] < math.inf)
    terms = terms.nan_to_num_(posinf=0).div_(terms.amax(dim=3, keepdim=True).clamp(min=_TINY))
    terms[1].square_().square_()
    return _over_mean(terms).sum(dim=0).masked_fill_(unknown, math.inf)


def choose_rows(scores: torch.Tensor, real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Distinct positions `[..., rows]`, the risky ones first, and how many rows each stands for: 0 if it is not `real`.

    This is priority sampling (Duffield, Lund and Thorup), so a weighted sum over the rows estimates that over all.
    """
    risky, drawn = row_counts(scores.shape[-1])
    worst = _largest(torch.where(real, scores, -1), risky)[1]
    others = scores.nan_to_num(posinf=0).scatter_(-1, worst, 0)
    chance = (_over_mean(others) + _UNIFORM_SHARE / (1 - _UNIFORM_SHARE)) * real
    bids = (chance / _evenly_scattered(scores.shape[-1], scores.device)).scatter_(-1, worst, -1)
    bids, ranked = _largest(bids, drawn + 1)
    positions = torch.cat([worst, ranked[..., :drawn]], dim=-1)
    highest_loser = bids[..., drawn : drawn + 1] if drawn < bids.shape[-1] else 0
    weights = (highest_loser / chance.gather(-1, positions).clamp(min=_TINY)).clamp_(min=1)
    weights[..., :risky] = 1
    return positions, weights * gather_flags(real.expand_as(scores), -1, positions)


def _largest(x: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and positions, falling. `topk` is faster, but only on a CPU does it break ties the same way each time."""
    if x.is_cpu:
        return x.topk(min(count, x.shape[-1]))
    values, positions = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :count], positions[..., :count]


def _group_costs(stats: BlockStats) -> torch.Tensor:
    """`[B, key heads, groups]`, from 0 to 1: how far the output moves, for each share of the attention on a group."""
    values = stats.values
    assert values is not None
    if stats.plan.summary_size:
        factors = torch.stack([values.variances, stats.keys.variances])
    else:
        factors = (values.variances + (values.means - values.means[:, :, :1]).square().sum(dim=3))[None]
    # Squares that have left float32's range say nothing, so their groups count alike.
    return (factors / factors.amax(dim=3, keepdim=True)).nan_to_num_(nan=1).clamp_(0, 1).prod(dim=0).sqrt_()


def _over_mean(x: torch.Tensor) -> torch.Tensor:
    return x / x.mean(dim=-1, keepdim=True).clamp(min=_TINY)


@constant
def _neighbours(grid: tuple[int, int, int], tokens: int, device: torch.device) -> torch.Tensor:
    """A token itself, and those beside it along each axis, as offsets."""
    strides = (stride for stride, side in zip((grid[1] * grid[2], grid[2], 1), grid, strict=True) if side > 1)
    offsets = sorted({0, *(sign * stride % tokens for stride in strides for sign in (1, -1))})
    return torch.tensor(offsets, device="cpu").to(device, non_blocking=True)


@constant
def _evenly_scattered(count: int, device: torch.device) -> torch.Tensor:
    """Numbers in (0, 1] that stand in for random ones. The golden ratio spreads the lowest over the sequence."""
    multiples = (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) * (math.sqrt(5) - 1) / 2
    return (1 - multiples % 1).float().to(device, non_blocking=True)
