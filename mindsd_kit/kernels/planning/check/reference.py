"""The check in plain torch."""

from collections.abc import Callable
from typing import Any

import torch

from mindsd_kit.kernels.ordering import reorder, softmax_attention
from mindsd_kit.kernels.parts import elements_at_once, in_parts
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
    compute: Callable[..., torch.Tensor] | None = None,
) -> torch.Tensor:
    """`compute` stands in for `exact_rows`."""
    compute = compute or exact_rows
    if plan.probed is None or q.dtype == torch.float64:
        exact = compute(q, k, v, tokens, plan, scale)
    else:
        exact = torch.cat([compute(q, k, v, tokens[..., : -plan.probed.shape[2]], plan, scale), plan.probed], dim=2)
    sparse = reorder(out, tokens)
    rows = torch.where(weights[..., None] > 0, exact.to(out.dtype), sparse)
    out.scatter_(2, tokens[..., None].expand_as(rows), rows)
    return relative_error(sparse, exact, weights)


def exact_rows(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tokens: torch.Tensor, plan: BlockPlan, scale: float
) -> torch.Tensor:
    """`[B, N, rows, D]`, in at least float32. Differentiable."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    if not tokens.numel():
        return q.new_empty(*tokens.shape, v.shape[3], dtype=dtype)

    def of_part(*part: Any) -> torch.Tensor:
        q, k, v, tokens, order, length = part
        bias = q.new_zeros((), dtype=dtype)
        if length is not None:
            real = torch.arange(k.shape[2], device=k.device) < length
            k, v = (torch.where(real[:, None], reorder(x, order), 0) for x in (k, v))
            bias = real.to(dtype).log()
        # Query heads that share their keys go side by side.
        rows = reorder(q, tokens).to(dtype).unflatten(1, (k.shape[1], -1)).flatten(2, 3) * scale
        k, v, step = k.to(dtype), v.to(dtype), max(4 * elements_at_once(q.device) // (k.shape[1] * k.shape[2]), 64)
        exact = torch.cat([softmax_attention(some, k, v, bias)[0] for some in rows.split(step, dim=2)], dim=2)
        return exact.view(*tokens.shape, -1)

    elements = k.shape[2] * max(k.shape[3], q.shape[1] // k.shape[1] * tokens.shape[2])
    return in_parts(of_part, (q, k, v, tokens, plan.key_order, plan.key_lengths), k.shape[1], elements)


def relative_error(rows: torch.Tensor, exact: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Float32 `[B, N]`, for `[B, N, rows, D]`."""
    both = torch.where(weights[..., None] > 0, torch.stack([rows - exact, exact]), 0)
    both /= both[1].abs().amax(dim=(2, 3), keepdim=True).clamp(min=1e-37)  # Squares of tiny values would vanish.
    errors, norms = both.square().sum(dim=4)
    error, norm = (errors * (weights - 1).clamp(min=0)).sum(dim=2), (norms * weights).sum(dim=2)
    return (error / norm.clamp(min=1e-37)).sqrt().float()
