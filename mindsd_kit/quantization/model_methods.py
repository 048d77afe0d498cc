"""Wraps the methods of diffusers and peft that read or write a layer's `weight`, and would take codes for values."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError
from mindsd_kit.quantization.linear import Linear8bit
from mindsd_kit.quantization.rounding import round_weight

Method = Callable[..., Any]


def wrap_methods(model: torch.nn.Module) -> None:
    _wrap(model, "save_pretrained", _save_widened)
    _wrap(model, "fuse_lora", _fuse_lora)
    for module in model.modules():
        _wrap(module, "fuse_projections", _fuse_projections)
        if _is_lora_on_8_bits(module) and module.merged:
            _wrap(module, "unmerge", _refuse_to_unfuse)


def _wrap(module: torch.nn.Module, name: str, wrapper: Method) -> None:
    """A partial follows the module into a deep copy. Pipelines read the signature of `save_pretrained`."""
    if hasattr(type(module), name) and name not in vars(module):
        method = getattr(module, name)
        vars(module)[name] = functools.update_wrapper(functools.partial(wrapper, module, method), method)


def _is_lora_on_8_bits(module: Any) -> bool:
    return isinstance(getattr(module, "base_layer", None), Linear8bit)


def _save_widened(model: torch.nn.Module, save: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Writes an ordinary checkpoint, which `from_pretrained` reads without this package."""

    def widen(layer: Linear8bit, state: dict[str, torch.Tensor], prefix: str, _: object) -> None:
        state[f"{prefix}weight"] = layer.dequantize().cpu()
        del state[f"{prefix}weight_scale"]

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Linear8bit):
                hooks.enter_context(layer.register_state_dict_post_hook(widen))
        return save(*args, **kwargs)


def _fuse_projections(attention: torch.nn.Module, fuse: Method, /, *args: Any, **kwargs: Any) -> None:
    """diffusers fuses the widened weights of this one module, and what it has made is rounded again."""
    before = set(attention.children())
    layers = [getattr(child, "base_layer", child) for child in before]
    codes = {layer: layer.weight for layer in layers if isinstance(layer, Linear8bit)}
    try:
        for layer in codes:
            layer.weight = torch.nn.Parameter(layer.dequantize(), requires_grad=False)
        fuse(*args, **kwargs)
    finally:
        for layer, weight in codes.items():
            layer.weight = weight
    like = next((layer for layer in codes if layer.multiplies_in_8_bits), None)
    for fused in attention.children():
        if like is not None and fused not in before and isinstance(fused, torch.nn.Linear):
            Linear8bit.convert(fused, round_weight(fused.weight, like.code_type))


def _fuse_lora(model: torch.nn.Module, fuse: Method, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(_is_lora_on_8_bits, model.modules())):
        raise ArgumentError(
            f"fuse_lora: {type(model).__name__} has 8-bit weights, whose steps are larger than most of a LoRA's "
            "changes; leave the LoRA unfused, which works as it is, or fuse it before quantize"
        )
    return fuse(*args, **kwargs)


def _refuse_to_unfuse(*_: object) -> None:
    raise ArgumentError("a LoRA that was fused before quantize is part of the 8-bit weights; load the model afresh")
