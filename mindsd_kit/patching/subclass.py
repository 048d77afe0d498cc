"""Reversible changes to one module, through a generated subclass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Methods = Callable[[Any], dict[str, Any]]  # from a base class to the methods that override it


def apply(module: Any, methods: Methods) -> None:
    if not hasattr(module, "_mindsd_base"):
        module.__class__ = _generate(module.__class__, methods)


def undo(module: torch.nn.Module) -> None:
    """If another library has subclassed ours since, ours stays beneath it, so it must be idle without its mark."""
    module.__class__ = vars(type(module)).get("_mindsd_base", type(module))


@functools.cache  # One class for all layers, so that they share compiled code.
def _generate(base: Any, methods: Methods) -> type:
    return type(base.__name__, (base,), {**methods(base), "__module__": base.__module__, "_mindsd_base": base})


class Replace(TorchFunctionMode):
    """Inside this context, calls to one torch function go to `replacement`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def replacement(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is self.function:
            func = self.replacement
        elif func is torch.Tensor.unflatten:  # Dynamo cannot trace the method inside a mode.
            func = torch.unflatten
        return func(*args, **(kwargs or {}))
