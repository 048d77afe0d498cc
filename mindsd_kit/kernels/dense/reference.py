"""Dense attention on torch's SDPA."""

import math

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import peak_at_zero, with_causal


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    allowed: torch.Tensor | None,
    bias: torch.Tensor | None,
    causal: bool,
) -> torch.Tensor:
    # With a scale that is not positive, SDPA's own causal mask turns into NaN.
    if causal and (allowed is not None or bias is not None or scale <= 0):
        allowed, causal = with_causal(allowed, q, k), False
    mask = allowed
    if bias is not None:
        mask = bias if allowed is None else torch.where(allowed, bias, -math.inf)
        # Only the CPU kernel takes a float32 bias with half inputs.
        if q.device.type != "cpu" or mask.dtype != torch.float32 or q.dtype == torch.float64:
            mask = (peak_at_zero(mask) if mask.element_size() > q.element_size() else mask).to(q.dtype)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    if mask is None or q.device.type == "cpu":
        return out
    attends = mask if mask.dtype == torch.bool else mask != -math.inf
    return torch.where(attends.any(dim=3, keepdim=True), out, 0)  # Not every kernel gives zeros for an empty row.
