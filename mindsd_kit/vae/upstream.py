"""The private names of torch and diffusers that decoding relies on. tests/vae/ exercises each."""

import copy
import inspect
from typing import Any

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook

_WRAPPERS = ("forward", "_conv_forward", "_compiled_call_impl")


@apply_forward_hook
def bring_to_device(vae: torch.nn.Module) -> None:
    """Lets model offload act, as the stock `decode` does."""


def decode_signature(vae_class: Any) -> inspect.Signature:
    """Older diffusers wraps `decode` in that decorator without passing its signature on."""
    decode = inspect.unwrap(vae_class.decode)
    return inspect.signature(inspect.getclosurevars(decode).nonlocals.get("method", decode))


def is_wrapped(module: torch.nn.Module) -> bool:
    """Whether a hook, torch.compile or the user has replaced how this very module runs."""
    return any(vars(module).get(name) is not None for name in _WRAPPERS)


def shallow_copy(module: torch.nn.Module) -> Any:
    """Its parameters and children can be replaced without touching the original's. Offload does not see it."""
    copied = copy.copy(module)
    own = vars(copied)
    own.update({name: own[name].copy() for name in ("_parameters", "_buffers", "_modules")})
    own.pop("_hf_hook", None)
    return copied
