"""The check with its exact rows from the native attention kernel."""

import torch

from mindsd_kit.kernels.attention.cpu import attend
from mindsd_kit.kernels.attention.execute import check_qkv
from mindsd_kit.kernels.ordering import reorder
from mindsd_kit.kernels.planning.check import reference
from mindsd_kit.plan import BlockPlan


def check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    tokens: torch.Tensor,
    weights: torch.Tensor,
    plan: BlockPlan,
    scale: float,
) -> torch.Tensor:
    return reference.check(q, k, v, out, tokens, weights, plan, scale, _exact_rows)


def _exact_rows(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tokens: torch.Tensor, plan: BlockPlan, scale: float
) -> torch.Tensor:
    """Rounded to the inputs' dtype, as the rows that they are held against."""
    out, lse = q.new_empty(*tokens.shape, v.shape[3]), q.new_empty(tokens.shape, dtype=torch.float32)
    if tokens.numel():
        rows, order = reorder(q, tokens), None if plan.key_lengths is None else plan.key_order
        everything = q.new_ones(1, 1, 1, 1, dtype=torch.bool)
        dense = BlockPlan(everything, (rows.shape[2], k.shape[2]), None, order, plan.key_lengths)
        check_qkv(rows, k, v)
        dense.check_fits(rows, k)
        attend(rows, k, v, dense, scale, out, lse)
    return out.float()
