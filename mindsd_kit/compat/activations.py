"""MindIE-SD's activations by name."""

from collections.abc import Callable

import torch
from torch import nn

from mindsd_kit import arguments
from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import REFERENCE, Kernel, Operator
from mindsd_kit.kernels.first_use import Comparison, SeededTensors


def _fast_gelu(x: torch.Tensor) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


def _case(run: Callable[..., torch.Tensor], draw: SeededTensors, size: int) -> list[Comparison]:
    x = draw.normal(37, size)
    return [(run(*draw.send(x)), _fast_gelu(x.float()))]


_FUSED = Kernel(
    "npu_fast_gelu",
    "npu",
    lambda x: vendor.operator("npu_fast_gelu")(x),
    lambda x: vendor.why_unusable("npu_fast_gelu", x, (*vendor.HALF_TYPES, torch.float32)),
    _case,
)
_FAST_GELU = Operator(Kernel("fast GELU in plain torch", REFERENCE, _fast_gelu), [_FUSED], variant=lambda x: (72,))


class FastGELU(nn.Module):
    """`x · sigmoid(1.702 · x)`."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return (_fast_gelu if torch.compiler.is_compiling() else _FAST_GELU)(hidden_states)


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "swish": nn.SiLU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "gelu-tanh": lambda: nn.GELU("tanh"),
    "gelu-fast": FastGELU,
}


def get_activation_layer(act_type: str) -> nn.Module:
    """A new module for `swish`, `silu`, `mish`, `gelu`, `relu`, `gelu-tanh` or `gelu-fast`, in any letter case."""
    name = act_type.lower() if isinstance(act_type, str) else act_type
    arguments.check_choice("act_type", name, list(_ACTIVATIONS))
    return _ACTIVATIONS[name]()
