"""The reference back end: plain torch, on any device, a few query rows at a time."""

import math

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.attention import eight_bits
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.dispatch import REFERENCE, Kernel
from mindsd_kit.kernels.ordering import reorder, restore_order, softmax_attention, summarise, summary_bias
from mindsd_kit.plan import BlockPlan

_MAX_ROWS = 128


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


def compute(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and log-sum-exp, in at least float32. Differentiable at full precision."""
    plan = plan.with_long_orders()
    batch, heads = q.shape[:2]
    dtype = torch.promote_types(q.dtype, torch.float32)
    q_block, k_block = plan.block_size
    key_blocks = plan.block_mask.shape[3]

    k, v = (reorder(x, plan.key_order) for x in (k, v))
    sample = torch.arange(batch, device=q.device)[:, None, None]
    key_head = torch.arange(heads, device=q.device) // (heads // k.shape[1])
    means = [summarise(x, plan) for x in (k, v) if plan.summary_size]
    # One more block, all padding, fills the lists of heads that keep fewer blocks than others.
    positions = torch.arange((key_blocks + 1) * k_block, device=q.device)
    real = positions < plan.lengths(k)[:, None]
    channels = []
    if plan.precision == "8bit":
        channels = eight_bits.measure_channels(k.to(dtype), v.to(dtype), real[:, : k.shape[2]])
        k, v = eight_bits.round_tokens(k, v, *channels)
        means = means and eight_bits.round_tokens(means[0], means[1], *channels)
    means, channels = [x[:, key_head] for x in means], [x.of_heads(key_head) for x in channels]
    blocked = [_in_blocks(x.to(dtype), real, k_block) for x in (k, v)]
    padding_bias = torch.where(real, 0.0, -math.inf).unflatten(1, (-1, k_block))

    queries = reorder(q, plan.query_order)
    mask = plan.block_mask.expand(batch, heads, -1, -1)
    gain = 0 if plan.summary_gain is None else plan.summary_gain[:, key_head, None]
    results = []
    # Not `tolist`, which fails under `vjp` in torch 2.9.
    for block, most_kept in enumerate(map(int, mask.sum(dim=3).amax(dim=(0, 1)).clamp(min=1).cpu())):
        chosen = torch.where(mask[:, :, block], positions[:key_blocks], key_blocks).sort().values[..., :most_kept]
        keys, values = (x[sample, key_head[:, None], chosen].flatten(2, 3) for x in blocked)
        bias = padding_bias[sample, chosen].flatten(2)[:, :, None]
        if means:
            keys, values = torch.cat([keys, means[0]], dim=2), torch.cat([values, means[1]], dim=2)
            bias = torch.cat([bias, summary_bias(plan, k, mask[:, :, block, None], dtype) + gain], dim=3)
        for rows in queries[:, :, block * q_block : (block + 1) * q_block].split(_MAX_ROWS, dim=2):
            if channels:
                results.append(eight_bits.softmax_attention(rows.to(dtype), keys, values, bias, scale, *channels))
            else:
                results.append(softmax_attention(rows.to(dtype) * scale, keys, values, bias))

    out, lse = (restore_order(torch.cat(pieces, dim=2), plan.query_order) for pieces in zip(*results, strict=True))
    return out, lse[..., 0]


def _in_blocks(x: torch.Tensor, real: torch.Tensor, block: int) -> torch.Tensor:
    """`[B, N, blocks, block, D]`, with zeros for padding, whose values may be anything."""
    padded = F.pad(x, (0, 0, 0, real.shape[1] - x.shape[2]))
    return torch.where(real[:, None, :, None], padded, 0).unflatten(2, (-1, block))


KERNEL = Kernel("the reference", REFERENCE, attend, traits=lambda *_: Traits((128, 64), 4096, 4096))
