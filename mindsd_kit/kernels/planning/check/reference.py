"""The check in plain torch. Other back ends bring their own two ways to attend, and share the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mindsd_kit.kernels.ordering import as_rows, constant, reorder, row_numbers, softmax_attention
from mindsd_kit.kernels.parts import elements_at_once, in_parts
from mindsd_kit.kernels.planning.check.sample import rank_bounds, reaches, row_counts, row_weights
from mindsd_kit.plan import BlockPlan

STANDARD_ERRORS = 2.0  # added to an estimate before it is held against the limit
LONE_SHARE = 0.3  # of the drawn rows' squared error
WORST_ROW, WORST_LONE_ROW = 6.0, 3.0  # times the limit, against the head's RMS row
LOST_ERROR, LOST_REACH = 2.0, 16.0  # A row with this squared error makes so many times its rank exact.


class CheckedError(NamedTuple):
    """Each is float32 `[B, N]`."""

    error: torch.Tensor  # the estimate of the relative error that is left
    added_rows: torch.Tensor  # how many rows after the risky ones had to be made exact
    leeway: torch.Tensor  # the squared limit over the squared error before that, and at most 1


def exact_rows(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tokens: torch.Tensor, plan: BlockPlan, scale: float
) -> torch.Tensor:
    """`[B, N, rows, D]`, in at least float32. Differentiable."""
    dtype = torch.promote_types(q.dtype, torch.float32)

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


def check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    ranked: torch.Tensor,
    plan: BlockPlan,
    scale: float,
    limit: float,
    *,
    compute: Callable[..., torch.Tensor] = exact_rows,
    add_rows: Callable[..., None] | None = None,
) -> CheckedError:
    """`compute` stands in for `exact_rows`. Without an `add_rows` for the device, the host reads the counts."""
    length = q.shape[2]
    tokens = ranked.index_select(2, rank_bounds(length, q.device)[1:])
    exact = compute(q, k, v, tokens, plan, scale).to(out.dtype)
    stored, rows = as_rows(out), row_numbers(out, tokens).flatten()
    sparse = stored.index_select(0, rows).view(exact.shape)
    stored.index_copy_(0, rows.long(), exact.flatten(0, 2))
    errors, weights = _squared_errors(sparse, exact, out, ranked, plan.key_lengths)
    verdict, count = _judge(errors, weights, length, plan.key_lengths, limit)

    if add_rows is not None:
        add_rows(q, k, v, out, ranked, count, plan, scale)
        return verdict
    risky, sharing = row_counts(length)[0], q.shape[1] // k.shape[1]
    order = None if plan.key_order is None else plan.key_order.expand(k.shape[:3])
    for sample, head in verdict.added_rows.nonzero().tolist():
        own, theirs = ((slice(sample, sample + 1), slice(at, at + 1)) for at in (head, head // sharing))
        lengths = None if plan.key_lengths is None else plan.key_lengths[own[0]]
        own_plan = replace(plan, key_order=None if order is None else order[theirs], key_lengths=lengths)
        tokens = ranked[own][..., risky : int(count[sample, head])]
        out[sample, head, tokens[0, 0]] = compute(q[own], k[theirs], v[theirs], tokens, own_plan, scale)[0, 0].to(
            out.dtype
        )
    return verdict


def _squared_errors(
    sparse: torch.Tensor, exact: torch.Tensor, out: torch.Tensor, ranked: torch.Tensor, lengths: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of the exact rows, over the squared norm of their head's dense output; and their weights."""
    weights, wide = row_weights(lengths, out.shape[2], out.device), torch.promote_types(out.dtype, torch.float32)
    rows = torch.stack([sparse - exact, exact, sparse])
    rows = rows if lengths is None else rows.masked_fill_(weights[..., None] == 0, 0)
    # Squares of tiny values would vanish.
    unit = rows.abs().amax(dim=(0, 3, 4))[..., None, None].clamp_(min=torch.finfo(out.dtype).tiny)
    squares, everywhere = (torch.linalg.vector_norm(x / unit, dim=-1, dtype=wide).square_() for x in (rows, out))
    if lengths is not None:
        is_padding = torch.arange(out.shape[2], device=out.device) >= lengths[:, None, None]
        everywhere = everywhere.gather(2, ranked).masked_fill_(is_padding, 0)
    # A sample alone would misjudge the norm of rows of unlike size, so it only corrects that of the whole output.
    norm = ((squares[1] - squares[2]) * (weights - 1)).sum(dim=2, keepdim=True) + everywhere.sum(dim=2, keepdim=True)
    return (squares[0] / norm.clamp_(min=1e-30)).float(), weights


def _judge(
    errors: torch.Tensor, weights: torch.Tensor, length: int, lengths: torch.Tensor | None, limit: float
) -> tuple[CheckedError, torch.Tensor]:
    """The verdict, and how many of each head's ranked rows must be exact."""
    risky, ranks = row_counts(length)[0], _ranks(length, errors.device)
    parts = errors * weights
    others = parts - errors  # A drawn row is exact now, so its error counts only for the others that it stands for.
    total = others.sum(dim=2, keepdim=True)
    too_much = torch.add(parts.cumsum(dim=2), (parts * others).cumsum(dim=2).sqrt_(), alpha=STANDARD_ERRORS) > limit**2
    # A small subject must not hide in a calm scene's mean. A row that rules the estimate has its like among the unseen.
    worst = torch.where(parts > total * LONE_SHARE, (WORST_LONE_ROW * limit) ** 2, (WORST_ROW * limit) ** 2)
    by_row = errors * (length if lengths is None else lengths[:, None, None])
    too_much |= by_row > worst
    # A row that is wholly wrong hangs on one key, and the ranking finds such rows only roughly.
    counts = torch.where(by_row > LOST_ERROR, (ranks + 1) * LOST_REACH, reaches(length, errors.device))
    count = (counts * too_much).amax(dim=2).clamp_(max=length)
    count = count if lengths is None else count.minimum(lengths.float()[:, None])
    error = (others * (ranks >= count[..., None])).sum(dim=2).sqrt_()
    return CheckedError(error, (count - risky).clamp_(min=0), limit**2 / total[..., 0].clamp(min=limit**2)), count


@constant
def _ranks(length: int, device: torch.device) -> torch.Tensor:
    return rank_bounds(length, device)[1:].float()
