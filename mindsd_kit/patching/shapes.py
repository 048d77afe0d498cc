"""The attention calls that a patched model will make, read from its modules without running or moving it."""

from typing import Any

import torch

from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.patching import ulysses
from mindsd_kit.patching.families import Family, find_modules
from mindsd_kit.runtime.warmup import Shape


def attention_shapes(model: Any, family: Family) -> list[Shape]:
    """Each distinct one. A UNet has several head sizes, and a model split by `device_map` several devices."""
    context = ulysses.context_of(model)
    ranks = 1 if context is None else context.ulysses_degree
    shapes = []
    for module in find_modules(model, family.self_attention):
        heads, width = getattr(module, "heads", None), getattr(module, "inner_dim", None)
        if not isinstance(heads, int) or not isinstance(width, int):
            raise UnsupportedModelError(
                f"warmup cannot tell the head size of {type(module).__name__}, which lacks `heads` or `inner_dim`; "
                "run one short generation instead"
            )
        dtype = getattr(model, "dtype", None) or next(module.parameters()).dtype
        shapes.append(Shape(max(heads // ranks, 1), width // heads, dtype, _execution_device(model, module)))
    return list(dict.fromkeys(shapes))


def _execution_device(model: Any, module: torch.nn.Module) -> torch.device:
    """Offloaded weights rest elsewhere. accelerate's hooks say where they run; under group offload, `device` does."""
    for owner in (*module.modules(), model):
        if (device := getattr(getattr(owner, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return getattr(model, "device", None) or next(module.parameters()).device
