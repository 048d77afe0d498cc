"""Plans under `max_error`: a few exact rows show how many more blocks each head needs.

That is only a good guess, which keeps the work low. `completion.py` makes the limit hold.
"""

from dataclasses import replace
from fractions import Fraction

import torch

from mindsd_kit.kernels.ordering import reorder, spread_positions
from mindsd_kit.kernels.planning.probe import PROBE
from mindsd_kit.kernels.planning.rank import RANK, BlockStats
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.arrangement import add_blocks
from mindsd_kit.sparse.planning.ladder import LEVELS, Ladder
from mindsd_kit.sparse.planning.request import PlanRequest

_LEAST_EMPHASIS = 0.02
_PROBED_ROWS = 64
_WORST_ROWS = 2  # of those, stand for rows that will be exact, and count only as much as the next
_STANDARD_ERRORS = 6.0  # So wide a margin gave the least work on captured attention: rows cost more than blocks.


def choose_blocks(
    request: PlanRequest, plan: BlockPlan, share: Fraction, key_metric: torch.Tensor | None = None
) -> BlockPlan:
    """Adds each row's best `share` of blocks to the plan, and then, by priority, what each head needs for the limit."""
    stats = BlockStats(request.q, request.k, request.v, plan, key_metric, request.run)
    priority, gain = request.run(RANK, request.q, stats, request.scale)
    plan, thresholds = replace(plan, summary_gain=gain), request.earlier.thresholds
    if request.max_error is None:
        return add_blocks(request, plan, priority, share)
    if thresholds is None:
        if share:
            plan, share = add_blocks(request, plan, priority, share), Fraction(0)
        emphasis = _emphasis(stats.queries.variances)
        thresholds = _threshold(request, plan, priority * emphasis, request.max_error)[..., None, None] / emphasis
    plan = replace(plan, thresholds=thresholds, row_distances=stats.queries.distances.flatten(2))
    return add_blocks(request, plan, priority, share, thresholds)


def _emphasis(variances: torch.Tensor) -> torch.Tensor:
    """A query block is ranked by its mean, which says the less about its rows, the more they differ."""
    return (variances / variances.amax(dim=2, keepdim=True)).nan_to_num_(nan=1).clamp_(min=_LEAST_EMPHASIS)[..., None]


def _threshold(request: PlanRequest, plan: BlockPlan, priority: torch.Tensor, limit: float) -> torch.Tensor:
    """`[B, N]`. In here, the heads of all samples stand in a row."""
    q, k, v, heads = request.q, request.k, request.v, request.q.shape[:2]
    real_blocks = plan.keys_per(plan.block_size[1], k)[:, None, None] > 0
    skipped, priority = (~plan.block_mask & real_blocks).expand_as(priority).flatten(0, 1), priority.flatten(0, 1)
    ladder = Ladder(priority, skipped, float(request.kept_share))
    thresholds = ladder.threshold(ladder.shares)

    positions = spread_positions(plan.lengths(k)[:, None, None], _PROBED_ROWS).expand(*heads, -1)
    rows = reorder(q, plan.orders(q, k)[0].int().expand(q.shape[:3]).gather(2, positions))
    blocks = (positions.flatten(0, 1).int() // plan.block_size[0]).long()[..., None].expand(-1, -1, priority.shape[2])
    of_rows = torch.where(skipped, priority, torch.inf).gather(1, blocks)
    entry = (of_rows[:, None] < thresholds[..., None, None]).sum(dim=1, dtype=torch.int32).to(torch.uint8)
    outputs = request.run(PROBE, rows, k, v, entry.unflatten(0, heads), plan, LEVELS, request.scale)

    above_all = (priority * skipped).amax(dim=(1, 2)) * 1.001 + 1e-37  # Finite, so that a check can lower it.
    threshold = ladder.first_within(limit**2, error_bound(outputs.flatten(0, 1)))[:, 0]
    return threshold.minimum(above_all).clamp(min=0).view(heads)


def error_bound(outputs: torch.Tensor) -> torch.Tensor:
    """`[heads, levels]`: what the squared limit must reach, from some rows' `[heads, rows, levels, D]` outputs."""
    # Squares of tiny values would vanish.
    outputs = outputs / outputs[:, :, -1:].abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-37)
    mean_norm = outputs[:, :, -1:].square().sum(dim=3).mean(dim=1, keepdim=True)
    errors = (outputs - outputs[:, :, -1:]).square_().sum(dim=3) / mean_norm.clamp(min=1e-30)
    errors = errors.minimum(errors.topk(_WORST_ROWS + 1, dim=1).values[:, -1:])
    return errors.mean(dim=1) + errors.std(dim=1, correction=0) * (_STANDARD_ERRORS / errors.shape[1] ** 0.5)
