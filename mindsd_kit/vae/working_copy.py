"""A copy of a VAE for one fast decode. It shares the weights unless they are cast, and the VAE never changes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0

from mindsd_kit.vae import layers, upstream
from mindsd_kit.vae.arithmetic import CHANNELS_LAST

_PARTS = ("post_quant_conv", "decoder")


def why_it_cannot_be_copied(vae: Any) -> str | None:
    for name, module in vae.named_modules():
        if not name.startswith(_PARTS):
            continue
        if upstream.is_wrapped(module):
            return f"its {name} is compiled, or has a hook such as group offload's"
        is_stock = type(module).__module__.startswith(("torch.nn.modules.", "diffusers.models."))
        is_plain = all(type(weight) is torch.nn.Parameter for weight in module.parameters(recurse=False))
        if not is_stock or not is_plain or getattr(module, "padding_mode", None) == "circular":
            return f"its {name} is not as diffusers makes it"
    return None


def working_copy(vae: Any, dtype: torch.dtype, channels_last: bool = False, device: str | None = None) -> Any:
    """Its decoder has the faster layers, and it neither tiles nor slices."""

    def copied(module: torch.nn.Module) -> torch.nn.Module:
        made = upstream.shallow_copy(module)
        for name, child in module.named_children():
            setattr(made, name, copied(child))
        for name, weight in module.named_parameters(recurse=False):
            layout = CHANNELS_LAST.get(weight.ndim) if channels_last and name == "weight" else None
            value = weight.detach().to(device=device, dtype=dtype, memory_format=layout or torch.preserve_format)
            setattr(made, name, torch.nn.Parameter(value, requires_grad=False))
        if isinstance(made, Attention):
            made.processor = AttnProcessor2_0()  # Ranks rely on its call of SDPA.
        if forward := layers.forward_of(made):
            replace_forward(made, forward)
        return made

    working = upstream.shallow_copy(vae)
    working.__class__ = next(cls for cls in type(vae).__mro__ if "_mindsd_layer" not in vars(cls))
    working.use_tiling = working.use_slicing = False
    for name in _PARTS:
        if (part := getattr(vae, name, None)) is not None:
            setattr(working, name, copied(part))
    return working


def replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """By a subclass: a bound method on the module would be a cycle, and keep its weights after the decode."""
    module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]


@functools.cache
def _subclass(base: type, forward: Callable[..., Any]) -> type:
    return type(base.__name__, (base,), {"forward": forward})
