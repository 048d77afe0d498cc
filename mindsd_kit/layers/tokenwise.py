"""Norms and rotary embeddings: one fused operator each on Ascend, and elsewhere plain torch for `compile` to fuse."""

import math
import numbers
from typing import Any

import torch

from mindsd_kit import arguments
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.tokenwise.norm import LAYER_NORM, RMS_NORM
from mindsd_kit.kernels.tokenwise.rope import ROPE

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None = None, eps: float = 1e-6, *, backend: str = "auto"
) -> torch.Tensor:
    """`x / sqrt(mean(x²) + eps) · weight` over the last axis, in the dtype of `x`. `weight` is `[C]`."""
    _check_input(x)
    _check_channels("weight", weight, x)
    return _run(RMS_NORM, backend, x, weight, _epsilon(eps))


def modulated_layer_norm(
    x: torch.Tensor,
    scale: torch.Tensor,
    shift: torch.Tensor,
    eps: float = 1e-6,
    *,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`layer_norm(x) · (1 + scale) + shift` over the last axis, in the dtype of `x`.

    Args:
        x: `[B, ..., C]`.
        scale, shift: `[C]`; `[B or 1, C]`, a row for each sample; or with the axes of `x`, to broadcast.
        weight, bias: the norm's own, `[C]`.
    """
    _check_input(x)
    _check_channels("weight", weight, x)
    _check_channels("bias", bias, x)
    wide = torch.promote_types(x.dtype, torch.float32)
    gain, shift = 1 + _modulation("scale", scale, x).to(wide), _modulation("shift", shift, x)
    if bias is not None:
        shift = shift + bias * gain
    return _run(LAYER_NORM, backend, x, gain if weight is None else gain * weight, shift, _epsilon(eps))


def rope(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    mode: str = "half",
    layout: str = "BNSD",
    backend: str = "auto",
) -> torch.Tensor:
    """Rotates pairs of features, in the dtype of `x`.

    Args:
        x: in `layout`, BNSD or BSND.
        cos, sin: `[S, D]`, or four axes that broadcast to `x`. A last axis of D/2 holds one value for each pair.
        mode: `half` pairs feature i with i + D/2, and `interleaved` pairs neighbours.
    """
    arguments.check_choice("mode", mode, ("half", "interleaved"))
    arguments.check_choice("layout", layout, ("BNSD", "BSND"))
    arguments.check_tensor("x", x, 4, layout)
    _check_input(x)
    if x.shape[3] % 2:
        raise ArgumentError(f"x has shape {list(x.shape)}; its features go in pairs, so the head size must be even")
    interleaved = mode == "interleaved"
    cos, sin = _table("cos", cos, x, layout, interleaved), _table("sin", sin, x, layout, interleaved)
    return _run(ROPE, backend, x, *torch.broadcast_tensors(cos, sin), interleaved)


def _run(operator: Operator[torch.Tensor], backend: str, x: torch.Tensor, *others: Any) -> torch.Tensor:
    arguments.check_backend(backend)
    if x.numel() == 0 or (torch.compiler.is_compiling() and backend != "npu"):
        return operator.reference.run(x, *others)
    return operator(x, *others, backend=backend)


def _check_input(x: torch.Tensor) -> None:
    _check_floating("x", x, x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ArgumentError(f"x has shape {list(x.shape)}; it needs a last axis with features")


def _check_floating(name: str, value: torch.Tensor, x: torch.Tensor) -> None:
    arguments.check_tensor(name, value)
    if value.dtype not in _DTYPES:
        raise ArgumentTypeError(f"{name} is {value.dtype}; make it float32, float16, bfloat16 or float64")
    if value.device != x.device:
        raise ArgumentError(f"{name} is on {value.device}; move it to {x.device}")


def _check_channels(name: str, value: torch.Tensor | None, x: torch.Tensor) -> None:
    if value is not None:
        _check_floating(name, value, x)
        if value.shape != x.shape[-1:]:
            raise ArgumentError(f"{name} has shape {list(value.shape)}; it needs [{x.shape[-1]}], the last axis of x")


def _epsilon(eps: float) -> float:
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real) or not 0 <= eps < math.inf:
        raise ArgumentError(f"eps={brief(eps)} must be a finite number, 0 or more, such as 1e-6")
    return float(eps)


def _broadcasts(value: torch.Tensor, x: torch.Tensor) -> bool:
    if value.ndim != x.ndim or value.shape[-1] != x.shape[-1]:
        return False
    return all(n == 1 or n == wanted for n, wanted in zip(value.shape, x.shape, strict=True))


def _modulation(name: str, value: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    _check_floating(name, value, x)
    spread = value
    while 1 <= value.ndim <= 2 and spread.ndim < x.ndim:
        spread = spread.unsqueeze(-2)
    if not _broadcasts(spread, x):
        raise ArgumentError(
            f"{name} has shape {list(value.shape)}; for x of {list(x.shape)} it needs [C], [B or 1, C], "
            "or the axes of x, with 1 where it is shared"
        )
    return spread


def _table(name: str, value: torch.Tensor, x: torch.Tensor, layout: str, interleaved: bool) -> torch.Tensor:
    _check_floating(name, value, x)
    table = value
    if table.ndim == 2 and table.shape[0] == x.shape[layout.index("S")]:
        table = table[None, None] if layout == "BNSD" else table[None, :, None]
    if table.ndim == 4 and 2 * table.shape[3] == x.shape[3]:
        table = torch.stack([table, table], dim=4 if interleaved else 3).flatten(3)
    if not _broadcasts(table, x):
        raise ArgumentError(
            f"{name} has shape {list(value.shape)}; for x of {list(x.shape)} in layout {layout} it needs "
            f"[{x.shape[layout.index('S')]}, {x.shape[3]}], or four axes that broadcast to x"
        )
    return table
