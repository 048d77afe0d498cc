"""The private names that 8-bit layers rely on. tests/quantization/ has a contract for each."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

int_mm, scaled_mm = torch._int_mm, torch._scaled_mm


def rebind_forward(module: torch.nn.Module, old: Callable[..., Any]) -> None:
    """The hooks of diffusers and accelerate hold the `forward` that they found. Give them that of the new class."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    for attributes in map(vars, (module, *references)):
        for name, value in attributes.items():
            if isinstance(value, MethodType) and value.__func__ is old:
                attributes[name] = MethodType(type(module).forward, module)
