"""The private names of torch's dispatcher."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, _dispatch_has_kernel_for_dispatch_key
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "tree_leaves"]


def body_of(operator: Any) -> Callable[..., Any] | None:
    """What it runs, if that is other operators. In one of ours, and in inference mode, torch's own arrive whole."""
    if operator.namespace == "mindsd_kit":
        return partial(operator._op_dk, DispatchKey.CompositeExplicitAutograd)
    if _dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
        return partial(operator._op_dk, DispatchKey.CompositeImplicitAutograd)
    return None


def writes_values(operator: Any) -> bool:
    return operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
