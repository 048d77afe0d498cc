"""Finds a model's repeated blocks, and the device that they run on."""

from typing import Any

import torch

from mindsd_kit.models import Family, find_modules
from mindsd_kit.patching import upstream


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
