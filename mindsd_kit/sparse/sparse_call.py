"""One sparse call: plan it with what earlier calls have left, execute it, check it, and leave the same for the next."""

from dataclasses import replace
from typing import NamedTuple

import torch

from mindsd_kit.config.options import read_options
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.dispatch import Route
from mindsd_kit.layout import TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.methods.table import METHODS, plan_blocks
from mindsd_kit.sparse.planning.completion import execute_within
from mindsd_kit.sparse.planning.request import Earlier
from mindsd_kit.sparse.reuse import Cost, PlanMemory
from mindsd_kit.sparse.schedule import Layer, Settings


class Means(NamedTuple):
    """How a call is to run."""

    planning: Route
    backend: str  # of the attention kernel
    traits: Traits
    precision: str
    launch: int = 0
    cost: Cost | None = None  # if the layer may go dense where that is faster


class SparseResult(NamedTuple):
    out: torch.Tensor
    plan: BlockPlan
    work: torch.Tensor  # as `BlockPlan.work`
    is_fresh: bool  # planned with nothing from an earlier call, which takes longer


def attend_sparsely(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layout: TokenLayout,
    scale: float,
    layer: Layer,
    settings: Settings,
    means: Means,
    memory: PlanMemory,
) -> SparseResult | None:
    """None if this layer has lately needed so much work that dense attention is faster."""
    (method, options, sparsity, max_error), (route, backend, traits, precision, launch, cost) = settings, means
    chosen = read_options(method, options)
    reuse_steps = getattr(chosen, "reuse_steps", None) or (None if traits.keeps_plans else 1)
    likeness = q.shape, k.shape, q.device, layout.spans, backend, precision, repr(settings)
    entry = memory.entry(layer, likeness, reuse_steps, cost)
    dense_samples = entry.dense_samples() if entry else []
    if entry and len(dense_samples) == len(q):
        return None

    earlier = entry.earlier if entry else Earlier()
    plan = plan_blocks(
        *(method, q, k, replace(layout, pass_token=memory.pass_token), sparsity, options, scale),
        v=v,
        max_error=max_error,
        backend=route.backend,
        precision=precision,
        earlier=earlier,
        on_fallback=route.on_fallback,
    )
    if dense_samples:  # They get what they would get in a batch of their own.
        plan = plan.dense_for(dense_samples, q)
    plan = replace(plan, launch=launch)
    out, plan = execute_within(max_error, q, k, v, plan, scale, backend, route, layout.first_grid()[1])
    work = plan.work_by_sample(q, k)
    if entry:
        entry.keep(plan, work, METHODS[method].orders_by_content(chosen))
    is_fresh = all(x is None for x in earlier)
    return SparseResult(out, plan, work[0] if len(work) == 1 else work.sum(dim=0), is_fresh)
