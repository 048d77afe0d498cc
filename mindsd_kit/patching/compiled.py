"""Operators that hide the patch's decisions from torch.compile, so that one graph serves every step and layer."""

from typing import Any

import torch

from mindsd_kit.errors import BackendError
from mindsd_kit.kernels.attention.execute import empty_output
from mindsd_kit.models.sdpa_call import SdpaCall, most_tokens
from mindsd_kit.patching import attention
from mindsd_kit.patching.attention import Degrees
from mindsd_kit.patching.patched_model import PatchedModel

# A replayed CUDA graph would repeat the decisions of the step that it was captured in.
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


@torch.library.custom_op("mindsd_kit::_observe", mutates_args=("model_tag",), **_TAGS)
def observe(
    model_tag: torch.Tensor, names: str, tensors: list[torch.Tensor], sides: list[int], positions: torch.Tensor | None
) -> None:
    """Declared to write its tag, so that the compiler keeps it, and runs it before the attention calls."""
    if not (patched := PatchedModel.tagged(model_tag)).is_entered:
        patched.begin_pass(dict(zip(names.split(), tensors, strict=True)), sides, positions, None)


@torch.library.custom_op("mindsd_kit::_patched_attention", mutates_args=(), **_TAGS)
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    model_tag: torch.Tensor,
    layer_tag: torch.Tensor,
    kernel: str,
    ulysses: int,
) -> torch.Tensor:
    call = SdpaCall(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    out = attention.answer(PatchedModel.tagged(model_tag), int(layer_tag), call, kernel, Degrees(ulysses))
    promised = empty_output(query, value)
    return out if out.stride() == promised.stride() else promised.copy_(out)


@torch.library.custom_op("mindsd_kit::_note_bypass", mutates_args=("model_tag",), **_TAGS)
def note_bypass(model_tag: torch.Tensor, layer_tag: torch.Tensor, inputs: list[torch.Tensor], ulysses: int) -> None:
    patched, tokens = PatchedModel.tagged(model_tag), most_tokens(inputs) * ulysses
    attention.note_bypass(patched, int(layer_tag), tokens, inputs[0].device, Degrees(ulysses))


@torch.library.custom_op("mindsd_kit::_refuse_backward", mutates_args=())
def _refuse_backward(grad: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The compiler traces a backward pass even if none will run, so the refusal waits until one does."""
    raise BackendError("a patched model has no gradients under torch.compile; run it uncompiled, or unpatch it")


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *(_refuse_backward(grad, x) for x in ctx.saved_tensors), *[None] * 9


attend.register_fake(lambda query, key, value, *_: empty_output(query, value))
attend.register_autograd(_backward, setup_context=_save_inputs)
_refuse_backward.register_fake(lambda grad, like: torch.empty_like(like))
