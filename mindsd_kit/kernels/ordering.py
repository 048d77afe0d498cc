"""Torch-side preparation that back ends share: token orders, summaries and biases."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch
import torch.nn.functional as F

from mindsd_kit.arguments import is_autocasting
from mindsd_kit.plan import BlockPlan, block_count

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if is_autocasting(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def constant(make: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Caches tensors that depend on shapes alone, so that they cost no launch. They may later meet autograd."""
    return cast(Callable[Arguments, Result], functools.lru_cache(maxsize=32)(torch.inference_mode(False)(make)))


def reorder(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    """The tokens of `[B, N, S, D]` in the order `[B or 1, N or 1, any length]`."""
    if order is None:
        return x
    if x.device.type == "cpu":
        if order.shape[:2] == (1, 1):
            return x.index_select(2, order[0, 0])
        samples, heads = (torch.arange(length, device=x.device) for length in x.shape[:2])
        return x[samples[:, None, None], heads[:, None], order]
    # Whole rows of a flat view: `gather` goes element by element, and CANN spells its index out.
    return as_rows(x).index_select(0, row_numbers(x, order).flatten()).view(*x.shape[:2], order.shape[2], x.shape[3])


def is_token_major(x: torch.Tensor) -> bool:
    """Whether a BNSD tensor is stored as BSND, as models store theirs."""
    return x.stride(1) < x.stride(2)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """`[B·N·S, D]`, in the order of storage."""
    return (x.transpose(1, 2) if is_token_major(x) else x).flatten(0, 2)


def row_numbers(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """`[B, N, length of the order]`: where those tokens are in `as_rows(x)`."""
    batch, heads, tokens, _ = x.shape
    first = _first_rows(batch, heads, tokens, is_token_major(x), x.device)
    # Not `add` with `alpha`, which Ascend computes in float32: rows past 2**24 would be wrong.
    return first + (order * heads if is_token_major(x) else order)


@constant
def _first_rows(batch: int, heads: int, tokens: int, token_major: bool, device: torch.device) -> torch.Tensor:
    samples, head = (torch.arange(length, dtype=torch.int32, device=device) for length in (batch, heads))
    return (samples[:, None] * (heads * tokens) + head * (1 if token_major else tokens))[..., None]


def restore_order(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    return x if order is None else reorder(x, inverse(order))


def inverse(order: torch.Tensor) -> torch.Tensor:
    """Off the CPU it is int32, because Ascend scatters int64 on its slow AI CPU."""
    dtype = order.dtype if order.device.type == "cpu" else torch.int32
    positions = torch.arange(order.shape[2], dtype=dtype, device=order.device).expand_as(order)
    return order.new_zeros(order.shape, dtype=dtype).scatter_(2, order, positions)


def spread_positions(lengths: torch.Tensor, count: int) -> torch.Tensor:
    """For `[..., 1]` lengths, `[..., count]` positions: one in each equal stretch.

    An even stride would meet the same few columns of a grid, so the golden ratio shifts each within its stretch.
    """
    index = torch.arange(count, device=lengths.device)
    return floor_divide((index * 65536 + (index * 40503 + 32768) % 65536) * lengths, 65536 * count)


# Ascend runs the plain forms of the next three on its slow AI CPU. benchmarks/cost/ai_core.py lists what it does not.


def floor_divide(x: torch.Tensor, divisor: int) -> torch.Tensor:
    """`x // divisor` for int64 values that int32 cannot hold. The quotient must be below 2**21."""
    return x // divisor if x.is_cpu else ((x - x % divisor).float() / divisor).round_().long()


def gather_flags(flags: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """`gather` for bool. CANN takes long rows only in the wider types, and short ones as bytes too."""
    if flags.device.type == "cuda" or flags.is_cpu or flags.shape[dim] <= 4096:
        return flags.view(torch.int8).gather(dim, index).view(torch.bool)
    return flags.half().gather(dim, index).bool()


def pad_flags(flags: torch.Tensor, padding: tuple[int, ...]) -> torch.Tensor:
    return F.pad(flags.view(torch.int8), padding).view(torch.bool)


def summarise(ordered: torch.Tensor, plan: BlockPlan) -> torch.Tensor:
    """The mean of each group of ordered keys or values, in at least float32. Padding does not count."""
    size, tokens = plan.summary_size, ordered.shape[2]
    if plan.key_lengths is not None:
        real = torch.arange(tokens, device=ordered.device) < plan.key_lengths[:, None]
        ordered = torch.where(real[:, None, :, None], ordered, 0)
    groups = F.pad(ordered, (0, 0, 0, -tokens % size)).unflatten(2, (block_count(tokens, size), size))
    sums = groups.sum(dim=3, dtype=torch.promote_types(ordered.dtype, torch.float32))
    return sums / plan.keys_per(size, ordered)[:, None, :, None].clamp(min=1)


def summary_bias(plan: BlockPlan, k: torch.Tensor, block_mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For rows `[B, N, rows, key blocks]` of the mask, each summary's log(count), or −inf where its block is exact."""
    counts = plan.keys_per(plan.summary_size, k)
    per_block = plan.block_size[1] // plan.summary_size  # Ascend's `repeat_interleave` stops at 2²² elements.
    is_exact = block_mask[..., None].expand(-1, -1, -1, -1, per_block).flatten(3)[..., : counts.shape[1]]
    return torch.where(is_exact, 0, counts[:, None, None]).to(dtype).log()


def peak_at_zero(bias: torch.Tensor) -> torch.Tensor:
    """Shifting a row of logits leaves its softmax alone, and lets what matters in it fit a half type."""
    return bias - bias.detach().amax(dim=-1, keepdim=True).nan_to_num(neginf=0)


def with_causal(allowed: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    lower = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    return lower if allowed is None else allowed & lower


def softmax_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and log-sum-exp `[..., 1]` for scaled queries. It builds all its logits, so pass few rows."""
    with without_autocast(q.device):
        logits = (q @ k.mT).add_(bias)
        peak = logits.detach().amax(dim=-1, keepdim=True)
        empty = peak == -torch.inf
        weights = logits.sub_(peak.masked_fill(empty, 0)).exp_()
        total = weights.sum(dim=-1, keepdim=True).masked_fill(empty, 1)
        return weights @ v / total, peak + total.log()
