"""Decomposed relative positions on `npu_prompt_flash_attention`, whose `pse_shift` comes after the scale."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.kernels.first_use import Comparison, SeededTensors

_NAME = "npu_prompt_flash_attention"
_MAX_BIAS_ELEMENTS = 2**25  # Queries go in runs, so that the whole bias never exists.


def _refusal(q: torch.Tensor, *others: torch.Tensor) -> str | None:
    if reason := vendor.why_unusable(_NAME, q, vendor.HALF_TYPES):
        return reason
    if q.shape[3] > 512 or q.shape[3] % 16 or q.shape[1] > 256:
        return f"{_NAME} takes up to 256 heads, whose size is a multiple of 16 up to 512"
    if vendor.needs_gradient(q, *others):
        return f"{_NAME} has no gradient"
    return None


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, by_row: torch.Tensor, by_column: torch.Tensor
) -> torch.Tensor:
    """BNSD attention, plus each query's logits for every key row `[B, N, S, H]` and key column `[B, N, S, W]`."""
    batch, heads, tokens, size = q.shape
    run = max(_MAX_BIAS_ELEMENTS // (batch * heads * tokens) // 128, 1) * 128
    k, v = k.contiguous(), v.contiguous()
    parts = [
        vendor.operator(_NAME)(
            queries.contiguous(),
            k,
            v,
            pse_shift=_bias(rows, columns).contiguous(),
            num_heads=heads,
            scale_value=size**-0.5,
            next_tokens=vendor.UNLIMITED,
            input_layout="BNSD",
        )
        for queries, rows, columns in zip(*(x.split(run, dim=2) for x in (q, by_row, by_column)), strict=True)
    ]
    return torch.cat(parts, dim=2)


def _bias(by_row: torch.Tensor, by_column: torch.Tensor) -> torch.Tensor:
    return (by_row[..., :, None] + by_column[..., None, :]).flatten(3)


def _case(run: Callable[..., torch.Tensor], draw: SeededTensors, head_size: int) -> list[Comparison]:
    inputs = [draw.normal(2, 2, 5 * 7, size) for size in (head_size, head_size, head_size, 5, 7)]
    q, k, v, by_row, by_column = (x.float() for x in inputs)
    return [(run(*draw.send(*inputs)), F.scaled_dot_product_attention(q, k, v, _bias(by_row, by_column)))]


KERNEL = Kernel(_NAME, "npu", _attend, _refusal, _case)
