"""The one place where a dense call is taken over from the user's kernel. The call has been counted already."""

import torch
import torch.nn.functional as F

from mindsd_kit.arguments import softmax_scale
from mindsd_kit.kernels.dense.execute import dense_attention
from mindsd_kit.kernels.dispatch import preferred_backend
from mindsd_kit.layers.fused import mask_and_bias
from mindsd_kit.models.sdpa_call import SdpaCall
from mindsd_kit.patching import upstream
from mindsd_kit.patching.patched_model import PatchedModel


def takes_over(patched: PatchedModel, kernel: str, inputs: list[torch.Tensor], is_self_attention: bool) -> bool:
    """Whether a dense attention module's SDPA call is to reach `attend`. If not, the module runs untouched.

    Compiled self-attention always reaches it. `inputs` are the module's, and `kernel` is the user's diffusers back end.
    """
    if is_self_attention and patched.config.precision == "8bit":
        return True
    if kernel != upstream.NATIVE or not inputs:
        return False
    if is_self_attention and preferred_backend(patched.config.backend, inputs[0].device) == "triton":
        may_have_a_mask = any(x.ndim != 3 or not x.is_floating_point() for x in inputs)
        return patched.config.precision == "auto" or may_have_a_mask
    return any(x.device.type == "npu" for x in inputs)


def attend(patched: PatchedModel, call: SdpaCall, kernel: str, is_self_attention: bool) -> torch.Tensor:
    """Run on the diffusers attention back end that the user chose, unless that is the default and ours gains on it."""
    q, k, v = call.query, call.key, call.value
    is_ours_to_choose = kernel == upstream.NATIVE or patched.config.precision == "8bit"
    if is_self_attention and is_ours_to_choose and (out := _attend_plainly(patched, call, kernel)) is not None:
        return out
    if kernel != upstream.NATIVE:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return upstream.dispatch_attention(q, k, v, *call[3:], backend=kernel).transpose(1, 2)
    if q.device.type != "npu" or call.dropout_p or q.ndim != 4:
        return F.scaled_dot_product_attention(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
    allowed, bias = mask_and_bias(call.attn_mask, None, q, k)
    scale, options = softmax_scale(call.scale, q.shape[3]), patched.engine.dense_options()
    return dense_attention(q, k, v, scale, allowed=allowed, bias=bias, causal=call.is_causal, **options)


def _attend_plainly(patched: PatchedModel, call: SdpaCall, kernel: str) -> torch.Tensor | None:
    """The result of a call that has at most a padding mask, if one of our kernels should run it."""
    if call.is_causal or call.dropout_p or (call.attn_mask is not None and call.attn_mask.dtype != torch.bool):
        return None
    scale = softmax_scale(call.scale, call.query.shape[3])
    if (padded := patched.family.padding(call.query, call.key, call.attn_mask, scale)) is None:
        return None
    out = patched.engine.attend_dense(*call[:3], padded.real_keys, scale, upstream.dense_path(kernel))
    return None if out is None else padded.zero_padded_rows(out)
