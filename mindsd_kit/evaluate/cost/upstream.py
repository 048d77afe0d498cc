"""The private names of torch's dispatcher. Without them, only the cost model is lost."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mindsd_kit.errors import BackendError

__all__ = ["TorchDispatchMode", "tree_leaves"]

try:
    from torch._C import DispatchKey, _dispatch_has_kernel_for_dispatch_key
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves
except ImportError as error:
    raise BackendError(
        f"the cost model cannot watch the operators of torch {torch.__version__} ({error}); upgrade mindsd-kit"
    ) from None


def body_of(operator: Any) -> Callable[..., Any] | None:
    """What it runs, if that is other operators. In one of ours, and in inference mode, torch's own arrive whole."""
    if operator.namespace == "mindsd_kit":
        return partial(operator._op_dk, DispatchKey.CompositeExplicitAutograd)
    if _dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
        return partial(operator._op_dk, DispatchKey.CompositeImplicitAutograd)
    return None


def writes_values(operator: Any) -> bool:
    return operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
