"""The check on Ascend: its sample on `npu_fusion_attention`, and the rows that it adds on the block-sparse operator."""

from typing import Any

import torch

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend import dense
from mindsd_kit.kernels.ascend.biases import hiding_bias, split_scale
from mindsd_kit.kernels.ascend.packing import clear_padding, packed, padding_flags, steps
from mindsd_kit.kernels.attention import npu as sparse
from mindsd_kit.kernels.attention.execute import empty_output
from mindsd_kit.kernels.attention.npu_rest import BLOCK
from mindsd_kit.kernels.ordering import reorder
from mindsd_kit.kernels.planning.check import reference
from mindsd_kit.kernels.planning.check.sample import row_counts
from mindsd_kit.plan import BlockPlan, block_count


def limit(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> str | None:
    return sparse.input_limit(q, v) or dense.limit(q, k, v)


def check(*call: Any) -> reference.CheckedError:
    return reference.check(*call, compute=_exact_rows, add_rows=_add_rows)


def _exact_rows(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tokens: torch.Tensor, plan: BlockPlan, scale: float
) -> torch.Tensor:
    queries, bias = reorder(q, tokens), None
    if plan.key_lengths is not None:
        k, v = clear_padding(packed([k, v], plan.key_order, k.shape[2]), k.shape[2], plan.key_lengths)
        bias = _padding_bias(plan.key_lengths, q.shape[1], k.shape[2], q.dtype)
        scale, factor = split_scale(scale)
        queries = queries if factor == 1 else queries * factor
    return dense.call(queries, k, v, scale, bias)


def _add_rows(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    ranked: torch.Tensor,
    count: torch.Tensor,
    plan: BlockPlan,
    scale: float,
) -> None:
    """A block of ranked rows keeps every key or none. So a head that needs no more rows costs only the copies."""
    length, count = q.shape[2], count[..., None]
    wanted = (steps(0, length, BLOCK, q.device, torch.float32) < count) & (count > row_counts(length)[0])
    mask = wanted[..., None].expand(-1, -1, -1, block_count(length, BLOCK))
    exact, lse = empty_output(q, v), q.new_empty(q.shape[:3], dtype=torch.float32)
    sparse.attend(
        q, k, v, BlockPlan(mask, (BLOCK, BLOCK), ranked.int(), plan.key_order, plan.key_lengths), scale, exact, lse
    )
    torch.where(lse[..., None] > -torch.inf, exact, out, out=out)


@derived
def _padding_bias(lengths: torch.Tensor, heads: int, tokens: int, dtype: torch.dtype) -> torch.Tensor:
    return (padding_flags(lengths, tokens).mT.expand(-1, heads, -1, -1) * hiding_bias(dtype)).to(dtype)
