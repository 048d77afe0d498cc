"""Block plans on `npu_block_sparse_attention`, without waiting for the device."""

import math

import torch

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.ascend.biases import padded_query_blocks
from mindsd_kit.kernels.ascend.packing import clear_padding, lengths_or, packed, steps
from mindsd_kit.kernels.attention.case import ragged_plans
from mindsd_kit.kernels.attention.npu_rest import BLOCK, attend_rest
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.kernels.ordering import as_rows, constant, inverse, is_token_major, pad_flags, row_numbers
from mindsd_kit.plan import BlockPlan, block_count

KERNEL = "npu_block_sparse_attention"
_FLOAT32_SOFTMAX, _MIXED_SOFTMAX = 0, 4  # values of `inner_precise`; an Ascend 950 takes only the second


def _traits(device: torch.device | None, dtype: torch.dtype | None, tokens: float, precision: str) -> Traits | None:
    return None if precision == "8bit" else Traits((128, BLOCK))


def input_limit(q: torch.Tensor, v: torch.Tensor) -> str | None:
    if reason := vendor.why_unusable(KERNEL, q, vendor.HALF_TYPES, since="2.9.0.post9", cann="9.0"):
        return reason
    if q.shape[3] not in (64, 128) or v.shape[3] != q.shape[3]:
        return f"{KERNEL} takes one head size, 64 or 128, not {q.shape[3]} for keys and {v.shape[3]} for values"
    return None


def _refusal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, *_: object) -> str | None:
    if reason := input_limit(q, v):
        return reason
    if plan.precision != "full":
        return f"{KERNEL} has no {plan.precision} form"
    if plan.block_mask.shape[3] > 1 and plan.block_size[1] % BLOCK:
        return f"{KERNEL} takes key blocks in multiples of {BLOCK}, not {plan.block_size[1]}"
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
    has_rest = plan.summary_size or plan.key_lengths is not None
    ordered_out, ordered_lse = (_with_rest if has_rest else _only_blocks)(q, k, v, plan, scale)
    tokens = q.shape[2]
    if plan.query_order is None:
        out.copy_(ordered_out[:, :, :tokens])
        lse.copy_(ordered_lse[:, :, :tokens, 0])
        return
    rows = row_numbers(ordered_out, inverse(plan.query_order))
    lse.copy_(as_rows(ordered_lse).index_select(0, rows.flatten()).view_as(lse))
    # Straight into the order in which `out` is stored.
    out, rows = (out.transpose(1, 2), rows.transpose(1, 2)) if is_token_major(out) else (out, rows)
    torch.index_select(as_rows(ordered_out), 0, rows.flatten(), out=out.view(-1, out.shape[3]))


def _only_blocks(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    (q_block, k_block), mask = plan.block_size, plan.block_mask.expand(*q.shape[:2], -1, -1)
    queries = packed([q], plan.query_order, mask.shape[2] * q_block)[0]
    pair = packed([k, v], plan.key_order, k.shape[2])
    out, lse, empty = _kept_blocks(queries, pair, mask, (q_block, block_count(k_block, BLOCK) * BLOCK), scale)
    return out.masked_fill_(empty, 0).flatten(2, 3), lse.flatten(2, 3)


def _with_rest(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    (q_block, k_block), mask, tokens = plan.block_size, plan.block_mask.expand(*q.shape[:2], -1, -1), k.shape[2]
    if missing := padded_query_blocks(mask.shape[2]) - mask.shape[2]:
        mask = pad_flags(mask, (0, 0, 0, missing))
    length = block_count(mask.shape[3] * k_block, BLOCK) * BLOCK
    queries = packed([q], plan.query_order, mask.shape[2] * q_block)[0]
    pair = clear_padding(packed([k, v], plan.key_order, length), tokens, plan.key_lengths)

    starts = steps(0, length, BLOCK, q.device, torch.int32)
    fine_mask = mask if k_block == BLOCK else mask.index_select(3, starts // k_block)
    whole = fine_mask & _whole_blocks(lengths_or(tokens, plan.key_lengths, q.device), length)
    out, lse, empty = _kept_blocks(queries, pair, whole, (q_block, BLOCK), scale)
    rest, rest_lse = attend_rest(queries, pair, mask, fine_mask, plan, tokens, scale)
    if not plan.summary_size:
        out.masked_fill_(empty, 0)
    # Two softmaxes over disjoint keys combine exactly, each weighted by its share of the total mass.
    rest_share = (rest_lse - lse).sigmoid_().nan_to_num_().to(out.dtype)
    return out.lerp_(rest, rest_share).flatten(2, 3), torch.logaddexp(lse, rest_lse).flatten(2, 3)


def _kept_blocks(
    q: torch.Tensor, pair: torch.Tensor, mask: torch.Tensor, block_size: tuple[int, int], scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Output, log-sum-exp and whether there is no key, as `[B, N, query blocks, block or 1, D or 1]`."""
    # An empty row is undefined for the operator, so it gets the first block, and its result is discarded.
    filled = mask.any(dim=3, keepdim=True)
    mask = torch.where(filled, mask.view(torch.int8), _first_only(mask.shape[3], mask.device))
    out, lse = vendor.operator(KERNEL)(
        q,
        *pair,
        mask.contiguous(),
        list(block_size),
        q_input_layout="BNSD",
        kv_input_layout="BNSD",
        num_key_value_heads=pair.shape[2],
        scale_value=scale,
        inner_precise=_MIXED_SOFTMAX if vendor.is_950(q.device) else _FLOAT32_SOFTMAX,
        softmax_lse_flag=1,
    )
    out, lse, empty = out.unflatten(2, (-1, block_size[0])), lse.unflatten(2, (-1, block_size[0])), ~filled[..., None]
    return out, lse.masked_fill_(empty, -math.inf), empty


@derived
def _whole_blocks(lengths: torch.Tensor, padded: int) -> torch.Tensor:
    return steps(BLOCK, padded + 1, BLOCK, lengths.device) <= lengths[:, None, None, None]


@constant
def _first_only(blocks: int, device: torch.device) -> torch.Tensor:
    return (torch.arange(blocks, device=device) == 0).view(torch.int8)


KERNELS = [Kernel(KERNEL, "npu", attend, _refusal, ragged_plans, _traits)]
