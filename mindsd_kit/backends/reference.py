"""The reference back end: plain torch, on any device, a few query rows at a time."""

import contextlib
import math

import torch
import torch.nn.functional as F

from mindsd_kit.plan import BlockPlan, block_count

MIN_TOKENS = 4096
_MAX_ROWS = 128


def refusal(q: torch.Tensor, v: torch.Tensor) -> str | None:
    return None


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: BlockPlan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    for target, result in zip((out, lse), compute(q, k, v, plan, scale), strict=True):
        target.copy_(result)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def reorder(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    """The tokens of `[B, N, S, D]` in the order `[B or 1, N or 1, S]`."""
    if order is None:
        return x
    if order.shape[:2] == (1, 1):
        return x.index_select(2, order[0, 0])
    return x.gather(2, order[..., None].expand(x.shape))


def compute(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and log-sum-exp, in at least float32. Differentiable."""
    batch, heads, q_len, _ = q.shape
    dtype = torch.promote_types(q.dtype, torch.float32)
    q_block, k_block = plan.block_size
    key_blocks = plan.block_mask.shape[3]

    # One more block, all padding, fills the lists of heads that keep fewer blocks than others.
    positions = torch.arange((key_blocks + 1) * k_block, device=q.device).expand(batch, -1)
    real = positions < (k.shape[2] if plan.key_lengths is None else plan.key_lengths[:, None])
    keys, values = (_in_blocks(reorder(x, plan.key_order).to(dtype), real, k_block) for x in (k, v))
    padding_bias = torch.where(real, 0.0, -math.inf).unflatten(1, (-1, k_block))
    sample = torch.arange(batch, device=q.device)[:, None, None]
    key_head = torch.arange(heads, device=q.device)[:, None] // (heads // k.shape[1])
    if size := plan.summary_size:
        counts = real.unflatten(1, (-1, size)).sum(dim=2).to(dtype)[:, None]
        mean_keys, mean_values = (
            (x.flatten(2, 3).unflatten(2, (-1, size)).sum(dim=3) / counts[..., None].clamp(min=1))[:, key_head[:, 0]]
            for x in (keys, values)
        )

    queries = reorder(q, plan.query_order)
    mask = plan.block_mask.expand(batch, heads, -1, -1)
    most_kept = mask.sum(dim=3).amax(dim=(0, 1)).clamp(min=1).tolist()
    results = []
    with without_autocast(q.device):
        for block in range(block_count(q_len, q_block)):
            kept = mask[:, :, block]
            chosen = torch.where(kept, positions[0, :key_blocks], key_blocks).sort().values[..., : most_kept[block]]
            parts = [x.flatten(2, 3) for x in (keys[sample, key_head, chosen], values[sample, key_head, chosen])]
            parts.append(padding_bias[sample, chosen].flatten(2))
            if size:
                is_exact = F.pad(kept, (0, 1)).repeat_interleave(k_block // size, dim=2)
                summaries = (mean_keys, mean_values, torch.where(is_exact, -math.inf, counts.log()))
                parts = [torch.cat(pair, dim=2) for pair in zip(parts, summaries, strict=True)]
            for rows in queries[:, :, block * q_block : (block + 1) * q_block].split(_MAX_ROWS, dim=2):
                results.append(_softmax_attention(rows.to(dtype) * scale, *parts))

    restore = None if plan.query_order is None else plan.query_order.argsort(dim=2)
    out, lse = (reorder(torch.cat(pieces, dim=2), restore) for pieces in zip(*results, strict=True))
    return out, lse[..., 0]


def _in_blocks(x: torch.Tensor, real: torch.Tensor, block: int) -> torch.Tensor:
    """`[B, N, blocks, block, D]`, with zeros for padding, whose values may be anything."""
    padded = F.pad(x, (0, 0, 0, real.shape[1] - x.shape[2]))
    return torch.where(real[:, None, :, None], padded, 0).unflatten(2, (-1, block))


def _softmax_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = (q @ k.mT).add_(bias[:, :, None])
    peak = logits.detach().amax(dim=3, keepdim=True)
    empty = peak == -math.inf
    weights = logits.sub_(peak.masked_fill(empty, 0)).exp_()
    total = weights.sum(dim=3, keepdim=True).masked_fill(empty, 1)
    return weights @ v / total, peak + total.log()
