"""The check with its exact rows from the native attention kernel."""

import functools

import torch

from mindsd_kit.kernels.attention.cpu import attend
from mindsd_kit.kernels.attention.execute import check_qkv
from mindsd_kit.kernels.ordering import reorder
from mindsd_kit.kernels.planning.check import reference
from mindsd_kit.plan import BlockPlan


def _exact_rows(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tokens: torch.Tensor, plan: BlockPlan, scale: float
) -> torch.Tensor:
    out, lse = q.new_empty(*tokens.shape, v.shape[3]), q.new_empty(tokens.shape, dtype=torch.float32)
    rows, order = reorder(q, tokens), None if plan.key_lengths is None else plan.key_order
    everything = q.new_ones(1, 1, 1, 1, dtype=torch.bool)
    dense = BlockPlan(everything, (rows.shape[2], k.shape[2]), None, order, plan.key_lengths)
    check_qkv(rows, k, v)  # Native code trusts the shapes.
    dense.check_fits(rows, k)
    attend(rows, k, v, dense, scale, out, lse)
    return out


check = functools.partial(reference.check, compute=_exact_rows)
