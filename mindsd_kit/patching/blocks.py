"""What can be read from a model without running or moving it: its blocks, their device and attention shapes."""

from typing import Any

import torch

from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.models import Family, find_modules
from mindsd_kit.patching import upstream
from mindsd_kit.sparse.warmup import Shape


def blocks_of(model: torch.nn.Module, family: Family) -> list[torch.nn.Module]:
    """The modules that hold self-attention. Many of diffusers' models do not list their repeated blocks."""
    attention = set(find_modules(model, family.self_attention))
    return [module for module in model.modules() if module is not model and not attention.isdisjoint(module.children())]


def execution_device(model: Any, module: torch.nn.Module) -> torch.device:
    """Offloaded weights rest elsewhere. accelerate's hooks say where they run; under group offload, `device` does."""
    for owner in (*module.modules(), model):
        if (device := upstream.execution_device(owner)) is not None:
            return torch.device(device)
    return getattr(model, "device", None) or next(module.parameters()).device


def attention_shapes(model: Any, family: Family, ranks: int = 1) -> list[Shape]:
    """Each distinct kind of call. A UNet has several head sizes, and a model with a `device_map` several devices."""
    context = upstream.context_of(model)
    ranks = ranks if context is None else context.ulysses_degree
    shapes = []
    for module in find_modules(model, family.self_attention):
        if (head_shape := family.head_shape(module)) is None:
            raise UnsupportedModelError(
                f"warmup cannot tell the head size of {type(module).__name__}, which lacks `heads` or `inner_dim`; "
                "run one short generation instead"
            )
        dtype = getattr(model, "dtype", None) or next(module.parameters()).dtype
        shapes.append(Shape(max(head_shape[0] // ranks, 1), head_shape[1], dtype, execution_device(model, module)))
    return list(dict.fromkeys(shapes))
