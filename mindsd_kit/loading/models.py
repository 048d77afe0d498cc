"""Builds a diffusers model without weights, and fills it one tensor at a time, in the dtypes of `from_pretrained`."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights

from mindsd_kit.loading import upstream


def skeleton(model_class: Any, config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Its parameters are meta tensors. Buffers, such as RoPE's tables, are real, since no file holds them."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with init_empty_weights(include_buffers=False):
            model = model_class.from_config(config)
    finally:
        torch.set_default_dtype(default)
    _cast_weights(model, dtype)
    return model.eval()


def cast(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, this spares the parts that must stay in float32."""
    (_cast_weights if upstream.float32_parts(model) else torch.nn.Module.to)(model, dtype)


def _cast_weights(model: torch.nn.Module, dtype: torch.dtype) -> None:
    kept = upstream.float32_parts(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype if kept.isdisjoint(name.split(".")) else torch.float32)


def fill(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Tensors that have the right dtype are not copied, so those of a mapped file stay on disk until they are used."""
    empty = model.state_dict()
    model.load_state_dict(
        {name: tensors[name].to(like.dtype).contiguous() for name, like in empty.items()}, assign=True
    )
