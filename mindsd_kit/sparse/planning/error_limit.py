"""`max_error`: a few exact query rows show how many more blocks each head needs, and then what error is left."""

import math
from dataclasses import replace
from fractions import Fraction

import torch

from mindsd_kit.kernels.dispatch import Route
from mindsd_kit.kernels.ordering import gather_flags, reorder
from mindsd_kit.kernels.planning.check import CHECK
from mindsd_kit.kernels.planning.check.reference import exact_rows
from mindsd_kit.kernels.planning.probe import PROBE
from mindsd_kit.kernels.planning.rank import RANK, BlockStats
from mindsd_kit.plan import BlockPlan, Budget
from mindsd_kit.sparse.planning.arrangement import add_blocks
from mindsd_kit.sparse.planning.exact_rows import choose_rows, row_counts, row_scores
from mindsd_kit.sparse.planning.ladder import LEVELS, Ladder
from mindsd_kit.sparse.planning.request import Request

_USUAL_SHARE = 0.17  # of its blocks, that a head keeps in the end
_LEAST_EMPHASIS = 0.02
_STANDARD_ERRORS = 2.0  # added to an estimate before it is held against the limit
_UNSEEN_ROWS, _LATE_ROWS = 0.3, 2.0
_LATE_SHARE = 0.45  # of the skipped blocks
_TAIL = 1.45  # times the limit, for the rows' errors in the mean of their sixth powers


def choose_blocks(
    request: Request, plan: BlockPlan, share: Fraction, key_metric: torch.Tensor | None = None
) -> BlockPlan:
    """Adds each row's best `share` of blocks to the plan, and then, by priority, what each head needs for the limit."""
    stats = BlockStats(request.q, request.k, request.v, plan, key_metric, request.run)
    priority, gain = request.run(RANK, request.q, stats, request.scale)
    plan = replace(plan, summary_gain=gain)
    if request.max_error is not None and (budget := request.earlier.budget) is not None:
        if request.layout.key_mask is not None:  # A drawn row may be padding now.
            real = gather_flags(request.layout.key_mask[:, None].expand(*budget.tokens.shape[:2], -1), 2, budget.tokens)
            budget = budget._replace(weights=budget.weights * real)
        plan = add_blocks(request, plan, priority.mul_(budget.emphasis), share, budget.threshold)
        return replace(plan, budget=budget, exact_rows=budget.tokens.shape[2])
    if share:
        plan = add_blocks(request, plan, priority, share)
    if request.max_error is None:
        return plan
    emphasis = _emphasis(stats.queries.variances)
    budget, probed = _measure(request, plan, stats, priority.mul_(emphasis), emphasis, request.max_error)
    plan = add_blocks(request, plan, priority, Fraction(0), budget.threshold)
    return replace(plan, budget=budget, probed=probed, exact_rows=budget.tokens.shape[2])


def check_output(
    run: Route,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    plan: BlockPlan,
    scale: float,
    limit: float,
) -> tuple[torch.Tensor, BlockPlan]:
    """The output with its exact rows, and the plan with the error that is left and, if need be, a larger budget.

    A budget never shrinks before it is measured again, so it comes to suit every guidance branch that shares it.
    """
    if plan.budget is None:
        return out, plan
    threshold, _, tokens, weights = plan.budget
    if out.requires_grad:
        # The values are the kernel's, as without gradients. Plain torch only lends its graph.
        checked = out.detach().clone()
        error = run(CHECK, q.detach(), k.detach(), v.detach(), checked, tokens, weights, plan, scale)
        exact = exact_rows(q, k, v, tokens, plan, scale).to(out.dtype)
        rows = torch.where(weights[..., None] > 0, exact, reorder(out, tokens))
        graph = out.scatter(2, tokens[..., None].expand_as(rows), rows)
        out = checked + (graph - graph.detach())
    else:
        error = run(CHECK, q, k, v, out, tokens, weights, plan, scale)
    # The error falls about as the root of the threshold.
    lowered = (threshold * error.clamp(min=limit).pow(-2) * limit**2).nan_to_num(nan=0)
    return out, replace(plan, error=error, budget=plan.budget._replace(threshold=lowered), probed=None)


def _emphasis(variances: torch.Tensor) -> torch.Tensor:
    """A query block is ranked by its mean, which says the less about its rows, the more they differ."""
    return (variances / variances.amax(dim=2, keepdim=True)).nan_to_num_(nan=1).clamp_(min=_LEAST_EMPHASIS)[..., None]


def _measure(
    request: Request, plan: BlockPlan, stats: BlockStats, priority: torch.Tensor, emphasis: torch.Tensor, limit: float
) -> tuple[Budget, torch.Tensor]:
    """Each head's budget, and the exact outputs of its drawn rows. In here, the heads of all samples stand in a row."""
    q, k, v, heads, kept_share = request.q, request.k, request.v, request.q.shape[:2], float(request.kept_share)
    real_blocks = plan.keys_per(plan.block_size[1], k)[:, None, None] > 0
    skipped = (~plan.block_mask & real_blocks).expand_as(priority).flatten(0, 1)
    priority = priority.flatten(0, 1)
    ladder = Ladder(priority, skipped, kept_share)

    # The budget is not known yet. The further a block lies above the usual one's threshold, the likelier it is kept.
    usual = ladder.threshold(priority.new_full((len(priority), 1), max(_USUAL_SHARE - kept_share, 0.05)))
    exposed = (usual[..., None] / priority).nan_to_num_(nan=1).clamp_(0, 1).mul_(skipped)
    lengths = plan.lengths(k)[:, None, None]
    scores = row_scores(request, stats, plan, exposed.unflatten(0, heads))
    positions, weights = choose_rows(scores, torch.arange(q.shape[2], device=q.device) < lengths)
    tokens = plan.orders(q, k)[0].int().expand(q.shape[:3]).gather(2, positions).long()

    drawn = slice(row_counts(q.shape[2])[0], None)
    blocks = (positions[..., drawn].flatten(0, 1).int() // plan.block_size[0]).long()
    blocks = blocks[..., None].expand(-1, -1, priority.shape[2])
    thresholds = ladder.threshold(ladder.shares)
    entry = (priority.gather(1, blocks)[:, None] < thresholds[..., None, None]).sum(dim=1, dtype=torch.float16)
    entry = (entry.to(torch.uint8) * gather_flags(skipped, 1, blocks)).unflatten(0, heads)
    outputs = request.run(PROBE, reorder(q, tokens[..., drawn]), k, v, entry, plan, LEVELS, request.scale)

    remaining = ladder.remaining(thresholds).unflatten(0, heads)
    levels = ladder.level_of(max(_USUAL_SHARE - kept_share, 0)), ladder.level_of(_LATE_SHARE)
    bound = error_bound(outputs, weights[..., drawn], lengths, remaining, *levels).flatten(0, 1)
    # Finite, so that a check can lower it.
    above_all = (priority * skipped).amax(dim=(1, 2)) * 1.001 + 1e-37
    threshold = ladder.first_within(limit**2, bound)[:, 0].minimum(above_all).clamp(min=0)
    return Budget(threshold.view(heads), emphasis, tokens, weights), outputs[..., -1, :]


def error_bound(
    outputs: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    remaining: torch.Tensor,
    usual: int,
    first_late: int,
) -> torch.Tensor:
    """`[B, N, levels]`: what the squared limit must reach, from the drawn rows' `[B, N, rows, levels, D]` outputs.

    `lengths` is `[B, 1, 1]`, and `remaining` the share of the skipped priority that is left at each level.
    The level `usual` keeps what most heads need. From `first_late` on, a good part of the skipped blocks is kept.
    """
    weights = weights[..., None]
    outputs = torch.where(weights[..., None] > 0, outputs, 0)
    exact = outputs[..., -1:, :]
    outputs /= exact.abs().amax(dim=(2, 3, 4), keepdim=True).clamp(min=1e-37)  # Squares of tiny values would vanish.
    mean_norm = (exact.square().sum(dim=4) * weights).sum(dim=2) / weights.sum(dim=2).clamp(min=1)
    errors = (outputs - exact).square_().sum(dim=4) / mean_norm[:, :, None].clamp(min=1e-30)
    # A drawn row ends up exact, so its error counts only for the others that it stands for.
    others = (weights - 1).clamp(min=0)
    parts = errors * others / lengths[..., None].clamp(min=1)
    bound = parts.sum(dim=2) + parts.std(dim=2, correction=0) * (_STANDARD_ERRORS * math.sqrt(parts.shape[2]))
    # Where single keys dominate, a few rows can be far off, and none of them drawn. So allow for more rows as bad as
    # the worst at the lowest level, to the extent that blocks are still skipped.
    bound += parts[..., :1].amax(dim=2) * remaining * _UNSEEN_ROWS
    # If it took many blocks to mend a drawn row, the priorities do not find such rows' keys, and others still wait.
    mended = (parts[..., first_late - 1 : first_late] - parts).amax(dim=2).clamp_(min=0)
    bound[..., first_late:] += mended[..., first_late:] * _LATE_ROWS
    # A small subject must not hide in the mean of a calm picture. The worst rows rule a high power.
    bound = bound.maximum((parts * errors.square()).sum(dim=2).pow(1 / 3) / _TAIL**2)
    # A row that is wholly wrong at the usual budget hangs on one key. No sample tells when the last such is mended.
    return bound + (parts[..., usual] * (errors[..., usual] > 1)).amax(dim=2, keepdim=True) * _LATE_ROWS
