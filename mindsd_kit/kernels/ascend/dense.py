"""Dense attention on `npu_fusion_attention`, whose masks mean "drop" and whose bias comes before the scale."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from mindsd_kit.kernels import first_use
from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.kernels.ordering import is_token_major, peak_at_zero, with_causal

KERNEL = "npu_fusion_attention"
MAX_HEADS = 256
_LARGEST_PADDING_MASK = 2**26  # elements


def limit(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> str | None:
    if reason := vendor.why_unusable(KERNEL, q, (*vendor.HALF_TYPES, torch.float32)):
        return reason
    if q.shape[3] > 768 or v.shape[3] != q.shape[3] or q.shape[1] > MAX_HEADS or max(q.shape[2], k.shape[2]) > 10**6:
        return f"{KERNEL} takes one head size up to 768, up to {MAX_HEADS} heads and up to a million tokens"
    return None


def _refusal(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    allowed: object,
    bias: torch.Tensor | None,
    causal: bool,
) -> str | None:
    if reason := limit(q, k, v):
        return reason
    if bias is not None and (scale <= 0 or vendor.needs_gradient(bias)):
        return f"{KERNEL} takes a bias only with a positive scale, and gives it no gradient"
    return None


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    allowed: torch.Tensor | None,
    bias: torch.Tensor | None,
    causal: bool,
) -> torch.Tensor:
    batch, heads, q_len, _ = q.shape
    allowed = with_causal(allowed, q, k) if causal else allowed
    pse = None
    if bias is not None:
        bias = bias.float() if allowed is None else torch.where(allowed, bias.float(), -torch.inf)
        allowed = bias != -torch.inf
        pse = (peak_at_zero(bias) / scale).clamp(min=torch.finfo(q.dtype).min).to(q.dtype)
        pse = pse.expand(batch if pse.shape[2] == 1 else -1, heads, -1, k.shape[2])
    if allowed is None:
        return call(q, k, v, scale, pse)
    if allowed.shape[1:] == (1, 1, k.shape[2]) and len(allowed) * q_len * k.shape[2] > _LARGEST_PADDING_MASK:
        # The operator wants a padding mask expanded to Sq×Sk, which is gigabytes for video. Drop those keys instead:
        # beside a call this long, the wait for their count is nothing.
        samples = []
        for i, real in enumerate(allowed.expand(batch, -1, -1, -1)):
            keys = real.flatten().nonzero()[:, 0]
            own_k, own_v = (x[i].transpose(0, 1).index_select(0, keys).transpose(0, 1)[None] for x in (k, v))
            own_pse = None if pse is None else pse[i, None].index_select(3, keys)
            samples.append(
                call(q[i, None], own_k, own_v, scale, own_pse) if len(keys) else torch.zeros_like(q[i, None])
            )
        return torch.cat(samples) if batch > 1 else samples[0]

    # A fully masked row is undefined for the operator, so it is left open, and its result is discarded.
    empty = ~allowed.any(dim=3, keepdim=True)
    drop = ~(allowed | empty)
    drop = drop.expand(batch if drop.shape[1] > 1 else -1, -1, q_len, k.shape[2]).contiguous()
    return call(q, k, v, scale, pse, drop).masked_fill(empty, 0)


def call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    pse: torch.Tensor | None,
    drop: torch.Tensor | None = None,
) -> torch.Tensor:
    """In the layout in which the keys are stored, so that a model's tensors are not copied."""
    layout, axis = ("BSND", 2) if is_token_major(k) else ("BNSD", 1)
    inputs, pse = (x.transpose(1, axis).contiguous() for x in (q, k, v)), None if pse is None else pse.contiguous()
    out = vendor.operator(KERNEL)(*inputs, q.shape[1], layout, pse=pse, atten_mask=drop, scale=scale)[0]
    return out.transpose(1, axis)


def _case(
    run: Callable[..., torch.Tensor], draw: first_use.SeededTensors, head_size: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    q, k, v = draw.normal(2, 4, 50, head_size), draw.normal(2, 2, 75, head_size), draw.normal(2, 2, 75, head_size)
    allowed, bias, scale = draw.flags(2, 1, 50, 75), draw.normal(2, 4, 50, 75), 1.5 * head_size**-0.5
    pairs = []
    for masks, additive in (((None, None), None), ((allowed, bias), torch.where(allowed, bias.float(), -torch.inf))):
        sent_q, sent_k, sent_v, *sent_masks = draw.send(q, k, v, *masks)
        expected = F.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), additive, scale=scale, enable_gqa=True
        )
        for keys in (sent_k, sent_k.transpose(1, 2).contiguous().transpose(1, 2)):  # both layouts
            pairs.append((run(sent_q, keys, sent_v, scale, *sent_masks, False), expected))
    return pairs


DENSE_KERNEL = Kernel(KERNEL, "npu", _attend, _refusal, _case)
