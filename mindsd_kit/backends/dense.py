"""Dense attention on each back end."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from mindsd_kit.backends import cpu
from mindsd_kit.backends.choice import choose_backend
from mindsd_kit.backends.execute import execute
from mindsd_kit.plan import BlockPlan


def dense_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    backend: str = "auto",
    *,
    allowed: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    causal: bool = False,
) -> torch.Tensor:
    """Attention on checked BNSD tensors. `allowed` and `bias` have four axes, and broadcast."""
    if backend != "auto":
        choose_backend(backend, q, v)
    pads_at_most = allowed is None or allowed.shape[1:] == (1, 1, k.shape[2])
    if backend != "reference" and pads_at_most and bias is None and not causal and cpu.beats_sdpa(q, k, v):
        return execute(q, k, v, _whole_plan(q, k, allowed), scale, "cpu")[0]
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(*q.shape[:3], v.shape[3])

    if causal and (allowed is not None or bias is not None):
        allowed, causal = with_causal(allowed, q, k), False
    mask = allowed
    if bias is not None:
        # Only the CPU kernel takes a float32 bias with half inputs.
        keep_float32 = q.device.type == "cpu" and bias.dtype == torch.float32 and q.dtype != torch.float64
        mask = bias if keep_float32 else bias.to(q.dtype)
        mask = mask if allowed is None else torch.where(allowed, mask, -math.inf)
    value_size = v.shape[3]
    if value_size < q.shape[3]:  # Torch's fused kernels need equal head sizes; its other path builds S×S.
        v = F.pad(v, (0, q.shape[3] - value_size))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    if mask is not None and q.device.type != "cpu":  # Not every fused kernel gives zeros for an empty row.
        attends = mask if mask.dtype == torch.bool else mask != -math.inf
        out = torch.where(attends.any(dim=3, keepdim=True), out, 0)
    return out if out.shape[3] == value_size else out[..., :value_size]


def _whole_plan(q: torch.Tensor, k: torch.Tensor, real_keys: torch.Tensor | None) -> BlockPlan:
    """One block that holds everything."""
    plan = BlockPlan(torch.ones(1, 1, 1, 1, dtype=torch.bool, device=q.device), (q.shape[2], k.shape[2]))
    if real_keys is None:
        return plan
    padding_last = (~real_keys[:, 0]).to(torch.int8).argsort(dim=2, stable=True)
    return dataclasses.replace(plan, key_order=padding_last, key_lengths=real_keys.sum(dim=(1, 2, 3)).expand(len(q)))


def with_causal(allowed: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    lower = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    return lower if allowed is None else allowed & lower
