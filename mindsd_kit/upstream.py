"""The private names of torch that the operators need. They stand apart from the patcher's, which import diffusers."""

from typing import Any, TypeGuard

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "is_fake", "pytree"]

SCALAR_READ = torch.ops.aten._local_scalar_dense.default

try:
    from torch._subclasses.fake_tensor import is_fake
except ImportError:

    def is_fake(x: object) -> TypeGuard[torch.Tensor]:
        """On the safe side: any subclass may have no memory to read."""
        return type(x) not in (torch.Tensor, torch.nn.Parameter)


def write_count(x: torch.Tensor) -> int | None:
    """It rises with each write in place. None where torch keeps no count."""
    return None if x.is_inference() else getattr(x, "_version", None)


def reshaped(x: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A temporary in another shape. Autograd sees no view, so the result may be changed in place."""
    unsafe_view = getattr(torch.ops.aten, "_unsafe_view", None)
    return x.view(shape).clone() if unsafe_view is None else unsafe_view(x, shape)


def extension_file() -> str:
    """torch's own native module, which links to its OpenMP runtime."""
    return torch._C.__file__


def finish_fsdp_setup(root: Any) -> None:
    """FSDP2 would do this at the first call, and take a block for the root if that were called before the model."""
    root._get_fsdp_state()._lazy_init()
