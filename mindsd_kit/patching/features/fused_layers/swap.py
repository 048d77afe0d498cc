"""What the swaps share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.patching.context import State
from mindsd_kit.subclass import Methods

MARK = "_mindsd_fused"  # on a swapped module: its PatchedModel


class Uses(State):
    def __init__(self) -> None:
        self.modules: set[int] = set()  # the identities of those that have run one kind of fused operator


class Swap(NamedTuple):
    name: str
    find: Callable[[torch.nn.Module], Iterable[torch.nn.Module]]
    methods: Methods
    # (a module, the model's dtype and device, head size, on_fallback): makes one small call such as the module's
    warm_up: Callable[[Any, dict[str, Any], int, Callable[[str], None]], object]


def stock_name(owner: object) -> str | None:
    """The name of its class, if that is diffusers' own, whose code is known."""
    return type(owner).__name__ if type(owner).__module__.startswith("diffusers.") else None


def is_active(module: torch.nn.Module, x: torch.Tensor) -> bool:
    """The compiler fuses the plain code by itself."""
    if torch.compiler.is_compiling() or x.device.type != "npu" or x.numel() == 0:
        return False
    return (patched := vars(module).get(MARK)) is not None and patched.current is not None


def counted(module: torch.nn.Module, name: str, operator: Operator[torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The operator, with its use by an active module and any fallback noted for the report."""
    patched: Any = vars(module)[MARK]
    generation = patched.current.generation
    generation.state(Uses, (patched, name)).modules.add(id(module))
    return functools.partial(operator, on_fallback=generation.engine.note_fallback)
