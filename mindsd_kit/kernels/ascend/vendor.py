"""Access to torch_npu, which is imported on first use."""

from importlib import import_module
from typing import Any

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)
UNLIMITED = 2**31 - 1  # a token window that hides nothing


def _library() -> Any:
    return import_module("torch_npu")


def operator(name: str) -> Any:
    return getattr(_library(), name)


def is_950(device: torch.device) -> bool:
    return device.type == "npu" and _library().npu.get_device_name(device).startswith(("Ascend950", "Ascend910_95"))


def why_missing() -> str | None:
    try:
        _library()
    except ImportError as error:
        return f"torch_npu does not import ({error}); install the `npu` extra"
    return None


def why_elsewhere(x: torch.Tensor) -> str | None:
    return None if x.device.type == "npu" else f"it needs npu tensors, not {x.device.type}"


def why_unusable(
    name: str, x: torch.Tensor, dtypes: tuple[torch.dtype, ...], since: str = "2.9", cann: str = ""
) -> str | None:
    if reason := why_elsewhere(x) or why_missing():
        return reason
    if not hasattr(_library(), name):
        return f"this torch_npu has no {name}; install torch-npu {since} or newer{cann and f', with CANN {cann}'}"
    if x.dtype not in dtypes:
        return f"{name} takes {' and '.join(map(str, dtypes))}, not {x.dtype}"
    return None


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
