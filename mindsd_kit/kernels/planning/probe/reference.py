"""The probe in plain torch, in one pass over the keys."""

import math
from dataclasses import replace
from typing import Any

import torch

from mindsd_kit.kernels.parts import in_parts, ordered_slices, slice_length
from mindsd_kit.plan import BlockPlan

_LOWEST_LOGIT = -60.0  # Lower ones would make subnormal weights, which are slow.


def probe(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, entry: torch.Tensor, plan: BlockPlan, levels: int, scale: float
) -> torch.Tensor:
    def of_part(*part: Any) -> torch.Tensor:
        q, k, v, entry, order, length, gain = part
        own = replace(plan, key_order=order, key_lengths=length, summary_gain=gain)
        return outputs_of(_sums(q, k, v, entry, own, levels, scale))[None]

    tensors = (q, k, v, entry, plan.key_order, plan.key_lengths, plan.summary_gain)
    return in_parts(of_part, tensors, k.shape[1], k.shape[2] * k.shape[3])


def outputs_of(sums: torch.Tensor) -> torch.Tensor:
    return sums[..., :-1] / sums[..., -1:].clamp(min=1e-30)


def _sums(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, entry: torch.Tensor, plan: BlockPlan, levels: int, scale: float
) -> torch.Tensor:
    """`[N, rows, levels, D + 1]`: the weighted values, and last the sum of the weights."""
    shape, k_block, group = (*q.shape[1:3], levels, v.shape[3] + 1), plan.block_size[1], plan.summary_size
    # Query heads that share their keys go side by side.
    rows, entry = (x[0].unflatten(0, (k.shape[1], -1)).flatten(1, 2) for x in (q.float() * scale, entry))
    sums = rows.new_zeros(*rows.shape[:2], *shape[2:])
    peak = rows.new_full((*rows.shape[:2], 1), torch.finfo(rows.dtype).min)
    step, level = slice_length(k, k_block), torch.arange(levels, device=q.device)[:, None]
    slices = (ordered_slices(x, plan.orders(q, k)[1], plan.key_lengths, k_block, step) for x in (k, v))
    for index, ((keys, real), (values, _)) in enumerate(zip(*slices, strict=True)):
        entries = entry[:, :, index * step // k_block : (index + 1) * step // k_block]
        ones = values.new_ones(()) if real is None else real.float()
        values = torch.cat([values, ones.expand(*values.shape[:3], 1)], dim=3)
        logits = rows @ keys.flatten(1, 2).mT
        if real is not None:
            logits.masked_fill_(~real.flatten(), -math.inf)
        earlier, peak = peak, peak.maximum(logits.amax(dim=2, keepdim=True))
        sums *= (earlier - peak).exp()[..., None]
        keeps = entries[:, :, None] <= level
        by_block = _weights(logits, peak).unflatten(2, (-1, k_block)).transpose(1, 2) @ values
        sums += keeps.float() @ by_block.transpose(1, 2)
        if group:
            key_sums, value_sums = (x.flatten(1, 2).unflatten(1, (-1, group)).sum(dim=2) for x in (keys, values))
            logits = rows @ (key_sums / value_sums[..., -1:].clamp(min=1)).mT
            skips = (~keeps)[..., None].expand(*keeps.shape, k_block // group).flatten(3)
            weights = _weights(logits, peak)[:, :, None] * skips
            if plan.summary_gain is not None:
                gain = plan.summary_gain[0, :, index * step // group : (index + 1) * step // group]
                value_sums[:, : gain.shape[1]] *= gain.exp()[..., None]
            sums += (weights.flatten(1, 2) @ value_sums).view_as(sums)
    return sums.view(shape)


def _weights(logits: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    return logits.sub_(peak).clamp_(_LOWEST_LOGIT, 0).exp_()
