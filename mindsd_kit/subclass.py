"""Reversible changes to one module or pipeline, through generated subclasses. Several may be stacked."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

Methods = Callable[[Any], dict[str, Any]]  # from a base class to the methods that override it


def apply(owner: object, methods: Methods) -> None:
    if not any(vars(cls).get("_mindsd_layer", (None,))[0] is methods for cls in type(owner).__mro__):
        _become(owner, _subclass(type(owner), methods))


def undo(owner: object, methods: Methods) -> None:
    """If another library has subclassed or changed our class since, it stays, so it must be idle without its mark."""
    cls, layers = type(owner), []
    while (layer := vars(cls).get("_mindsd_layer")) and all(vars(cls).get(k) is v for k, v in layer[1].items()):
        layers.append(layer[0])
        cls = cls.__bases__[0]
    if methods in layers:
        _become(owner, functools.reduce(_subclass, (kept for kept in reversed(layers) if kept is not methods), cls))


def _become(owner: object, cls: type) -> None:
    object.__setattr__(owner, "__class__", cls)  # torch.compile's wrapper would pass a plain assignment on


def _subclass(base: type, methods: Methods) -> type:
    # Layers share a class, and so compiled code. Pipelines do not, because cache-dit writes to theirs.
    is_layer = issubclass(base, torch.nn.Module)
    return _shared(cast(Any, base), id(base), methods) if is_layer else _generate(base, methods)


@functools.cache
def _shared(base: type, identity: int, methods: Methods) -> type:
    return _generate(base, methods)


def _generate(base: type, methods: Methods) -> type:
    made = methods(base)
    names = {"__module__": base.__module__, "__doc__": base.__doc__, "_mindsd_layer": (methods, made)}
    is_looked_up = issubclass(base, torch.nn.Module) and (hasattr(base, "save_pretrained") or "Block" in base.__name__)
    return (_LikeItsBase if is_looked_up and type(base) is type else type)(base.__name__, (base,), {**made, **names})


class _LikeItsBase(type):
    """`from_pipe` compares a component's class with an annotation, and diffusers' hooks look a block's up."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or ("_mindsd_layer" in vars(cls) and cls.__bases__[0] == other)

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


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
