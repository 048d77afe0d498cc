"""The rest of a plan, on `npu_fusion_attention`: its summaries, and the keys after the last whole block.

Each query block has one row of bias, which hides what the block-sparse operator has computed. So the host need not
know where the padding starts.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend.biases import attend_by_block, hiding_bias, split_scale
from mindsd_kit.kernels.ascend.packing import group_counts, lengths_or, steps
from mindsd_kit.kernels.ordering import constant, gather_flags, reorder
from mindsd_kit.plan import BlockPlan

BLOCK = 128  # keys


class _Tables(NamedTuple):
    """Biases come before the scale, and are shifted so that a half type holds a whole group's log(count) exactly."""

    shift: float
    hidden: torch.Tensor
    group_bias: torch.Tensor  # by the number of real keys in the group
    mean_factor: torch.Tensor  # the same: undoes the zeros in its mean
    tail_bias: torch.Tensor  # [BLOCK, BLOCK], by the number of real keys in the tail


class Columns(NamedTuple):
    """What depends on each sample's length."""

    tail_block: torch.Tensor  # [B, 1, 1, 1]
    tail_positions: torch.Tensor  # [B, 1, BLOCK]
    tail_bias: torch.Tensor  # [B, 1, 1, BLOCK]
    group_bias: torch.Tensor  # [B, groups]
    mean_factor: torch.Tensor  # [B, groups]


def attend_rest(
    q: torch.Tensor,
    pair: torch.Tensor,
    mask: torch.Tensor,
    fine_mask: torch.Tensor,
    plan: BlockPlan,
    tokens: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and log-sum-exp `[B, N, query blocks, block, D and 1]`.

    `q` and the `pair` of keys and values are packed. `fine_mask` is `mask` for key blocks of `BLOCK`.
    """
    (batch, heads, q_blocks, k_blocks), size = mask.shape, plan.summary_size
    groups = k_blocks * plan.block_size[1] // size if size else 0
    kernel_scale, key_factor = split_scale(scale)
    tables = _tables(size or 1, kernel_scale, q.dtype, q.device)
    lengths = lengths_or(tokens, plan.key_lengths, q.device)
    columns = _columns(lengths, size or 1, groups, pair.shape[3], kernel_scale, q.dtype)

    positions = columns.tail_positions.expand(2, batch, 1, BLOCK).flatten(0, 1)
    rest = reorder(pair.flatten(0, 1), positions).unflatten(0, (2, batch))
    keeps_tail = gather_flags(fine_mask, 3, columns.tail_block.expand(batch, heads, q_blocks, 1))
    bias = torch.where(keeps_tail, columns.tail_bias, tables.hidden)
    if size:
        means = pair[:, :, :, : groups * size].unflatten(3, (groups, size)).mean(dim=4)
        rest = torch.cat([rest, means.mul_(columns.mean_factor[:, None, :, None])], dim=3)
        group_bias = columns.group_bias[:, None]
        if (gain := plan.summary_gain) is not None:
            gain = F.pad(gain, (0, groups - gain.shape[2])) if groups != gain.shape[2] else gain
            group_bias = torch.add(group_bias, gain, alpha=1 / kernel_scale).to(q.dtype)
            group_bias = group_bias[:, :, None].expand(-1, -1, heads // gain.shape[1], -1).flatten(1, 2)
        group_bias = group_bias.unflatten(2, (1, k_blocks, -1))
        bias = torch.cat([bias, torch.where(mask[..., None], tables.hidden, group_bias).flatten(3)], dim=3)
    if key_factor != 1:
        rest[0].mul_(key_factor)

    out, lse = attend_by_block(q, rest, bias, kernel_scale)
    lse.sub_(tables.shift)
    if plan.key_lengths is not None:  # Only then can a row have no key at all.
        lse.masked_fill_((bias.amax(dim=3) < hiding_bias(q.dtype) / 2)[..., None, None], -math.inf)
    return out, lse


@constant
def _tables(size: int, scale: float, dtype: torch.dtype, device: torch.device) -> _Tables:
    shift = float(torch.tensor(math.log(size) / scale, dtype=dtype, device="cpu")) * scale - math.log(size)
    hidden = torch.tensor(hiding_bias(dtype), dtype=torch.float32, device="cpu")
    counts, keys = (torch.arange(n, dtype=torch.float32, device="cpu") for n in (size + 1, BLOCK))
    tables = (
        hidden,
        ((counts.log() + shift) / scale).maximum(hidden),
        size / counts.clamp(min=1),
        torch.where(keys < keys[:, None], shift / scale, hidden),
    )
    return _Tables(shift, *(x.to(dtype).to(device) for x in tables))


@derived
def _columns(lengths: torch.Tensor, size: int, groups: int, padded: int, scale: float, dtype: torch.dtype) -> Columns:
    device = lengths.device
    tables = _tables(size, scale, dtype, device)
    tail_block = (lengths.int() // BLOCK).clamp_(max=padded // BLOCK - 1).long()[:, None, None]
    counts = group_counts(lengths, groups * size, size)[:, 0, :, 0]
    return Columns(
        tail_block[..., None],
        steps(0, BLOCK, 1, device) + tail_block * BLOCK,
        tables.tail_bias.index_select(0, lengths % BLOCK)[:, None, None],
        *(table.index_select(0, counts.flatten()).view_as(counts) for table in (tables.group_bias, tables.mean_factor)),
    )
