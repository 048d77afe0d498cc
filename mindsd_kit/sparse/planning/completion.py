"""Executes a plan under `max_error`: every call finds its own riskiest rows, and makes as many exact as it must.

Nothing here comes from an earlier call. So the limit holds whatever made the plan, and it covers 8-bit rounding.
"""

from dataclasses import replace

import torch

from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.dispatch import Route
from mindsd_kit.kernels.ordering import constant, reorder
from mindsd_kit.kernels.planning.check import CHECK
from mindsd_kit.kernels.planning.check.reference import exact_rows
from mindsd_kit.kernels.planning.check.sample import rank_bounds, row_counts
from mindsd_kit.kernels.planning.risk import RISK
from mindsd_kit.layout import Grid
from mindsd_kit.plan import BlockPlan

_LEAST_LIMIT = 1e-5


def execute_within(
    limit: float | None,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: BlockPlan,
    scale: float,
    backend: str,
    run: Route,
    grid: Grid = (1, 1, 1),
) -> tuple[torch.Tensor, BlockPlan]:
    """The output of self-attention, and the plan with its exact rows and the error that is left.

    A budget that fell short is raised, so that later calls need fewer rows. It never shrinks before it is measured
    again, so it comes to suit every guidance branch that shares it.
    """
    out, lse = execute(q, k, v, plan, scale, backend)
    if limit is None or not q.numel():
        return out, plan
    limit, length = max(limit, torch.finfo(q.dtype).eps / 2, _LEAST_LIMIT), q.shape[2]  # Exact rows are rounded too.
    # The values are the kernels', with or without gradients. Plain torch only lends its graph.
    checked, inputs = out.detach().clone() if out.requires_grad else out, [x.detach() for x in (q, k, v)]
    if plan.row_distances is None:  # A dense plan has only rounding to fear, which grows with the query.
        plan = replace(plan, row_distances=torch.linalg.vector_norm(inputs[0], dim=3).float().square_())
    risks = run(RISK, *inputs[:2], lse.detach(), plan, _neighbours(grid, length, q.device), scale)
    ranked = risks.argsort(dim=2, descending=True, stable=True)
    error, added_rows, leeway = run(CHECK, *inputs, checked, ranked, plan, scale, limit)
    if out.requires_grad:
        ranks = torch.arange(length, device=q.device)
        is_drawn = torch.isin(ranks, rank_bounds(length, q.device))
        is_exact = is_drawn | (ranks < row_counts(length)[0] + added_rows[..., None])
        needed = is_exact.any(dim=(0, 1))
        tokens = ranked[..., needed]
        exact = exact_rows(q, k, v, tokens, plan, scale).to(out.dtype)
        rows = torch.where(is_exact[..., needed, None], exact, reorder(out, tokens))
        graph = out.scatter(2, tokens[..., None].expand_as(rows), rows)
        checked = checked + (graph - graph.detach())
    # The squared error falls about as the threshold does.
    thresholds = None if plan.thresholds is None else plan.thresholds * leeway[..., None, None]
    plan = replace(plan, thresholds=thresholds, row_distances=None)
    return checked, replace(plan, exact_rows=sum(row_counts(length)), added_rows=added_rows, error=error)


@constant
def _neighbours(grid: Grid, tokens: int, device: torch.device) -> torch.Tensor:
    """A token itself, and those beside it along each axis, as offsets."""
    strides = (stride for stride, side in zip((grid[1] * grid[2], grid[2], 1), grid, strict=True) if side > 1)
    offsets = sorted({0, *(sign * stride % tokens for stride in strides for sign in (1, -1))})
    return torch.tensor(offsets, device="cpu").to(device, non_blocking=True)
