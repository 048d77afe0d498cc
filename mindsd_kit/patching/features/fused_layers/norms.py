"""The swaps of norms. diffusers' own RMSNorm, as in HunyuanVideo and Qwen-Image, calls `npu_rms_norm` already."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mindsd_kit.kernels.tokenwise.norm import LAYER_NORM, RMS_NORM
from mindsd_kit.patching import upstream
from mindsd_kit.patching.features.fused_layers.swap import Swap, counted, is_active, stock_name

# The norms whose result these classes use only as `norm(x) * (1 + scale) + shift`.
_MODULATED = {
    "WanTransformerBlock": ("norm1", "norm3"),
    "WanVACETransformerBlock": ("norm1", "norm3"),
    "AdaLayerNormZero": ("norm",),
    "AdaLayerNormZeroSingle": ("norm",),
    "FluxTransformerBlock": ("norm2", "norm2_context"),
    "HunyuanVideoTransformerBlock": ("norm2", "norm2_context"),
    "QwenImageTransformerBlock": ("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"),
}


def _rms_norms(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return (module for module in model.modules() if _is_torchs(module, "RMSNorm") and _has_one_axis(module))


def _rms_methods(base: Any) -> dict[str, Any]:
    inherited = base.forward

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        if not is_active(self, x):
            return inherited(self, x)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps  # torch computes in float32
        return counted(self, RMS.name, RMS_NORM)(x, self.weight, eps)

    return {"forward": forward}


def _modulated_norms(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for parent in model.modules():
        for name in _MODULATED.get(stock_name(parent) or "", ()):
            norm = getattr(parent, name, None)
            is_stock = _is_torchs(norm, "LayerNorm") or stock_name(norm) == "FP32LayerNorm"
            if norm is not None and is_stock and norm.weight is None and _has_one_axis(norm):
                yield norm


def _is_torchs(module: object, name: str) -> bool:
    """By name, which our own subclass keeps. A user's subclass may compute anything."""
    return (type(module).__module__, type(module).__name__) == (torch.nn.RMSNorm.__module__, name)


def _has_one_axis(norm: Any) -> bool:
    return len(norm.normalized_shape) == 1


def _modulated_methods(base: Any) -> dict[str, Any]:
    inherited = base.forward

    def forward(self: Any, x: torch.Tensor) -> Any:
        # A hook or a wrapper would want to see a real tensor.
        if not is_active(self, x) or "forward" in vars(self) or upstream.has_forward_hooks(self):
            return inherited(self, x)
        return _Pending(self, x, functools.partial(inherited, self, x))

    return {"forward": forward}


class _Pending:
    """A layer norm that waits for its `* gain + shift`, to do all three at once. Any other use computes it plainly."""

    def __init__(self, norm: Any, x: torch.Tensor, plain: Callable[[], torch.Tensor], gain: Any = None) -> None:
        self._norm, self._x, self._plain, self._gain = norm, x, plain, gain

    def __mul__(self, gain: Any) -> Any:
        if self._gain is not None or not self._fits(gain):
            return self._plain() * gain
        return _Pending(self._norm, self._x, lambda: self._plain() * gain, gain)

    def __add__(self, shift: Any) -> torch.Tensor:
        if self._gain is None or not self._fits(shift):
            return self._plain() + shift
        x = self._x.to(functools.reduce(torch.promote_types, (self._x.dtype, self._gain.dtype, shift.dtype)))
        return counted(self._norm, MODULATED.name, LAYER_NORM)(x, self._gain, shift, self._norm.eps)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._plain()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_computed(args), **{name: _computed(value) for name, value in (kwargs or {}).items()})

    def _fits(self, other: object) -> bool:
        shape = self._x.shape
        if not isinstance(other, torch.Tensor) or other.ndim != len(shape) or other.shape[-1] != shape[-1]:
            return False
        return all(n in (1, wanted) for n, wanted in zip(other.shape, shape, strict=True))


def _computed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_computed, value))
    return value._plain() if isinstance(value, _Pending) else value


def _warm_up_rms(norm: Any, like: dict[str, Any], head_size: int, on_fallback: Callable[[str], None]) -> object:
    return RMS_NORM(torch.ones(1, *norm.normalized_shape, **like), None, 1.0, on_fallback=on_fallback)


def _warm_up_modulated(norm: Any, like: dict[str, Any], head_size: int, on_fallback: Callable[[str], None]) -> object:
    x = torch.ones(1, *norm.normalized_shape, **like)
    x = x.float() if stock_name(norm) == "FP32LayerNorm" else x
    return LAYER_NORM(x, x, x, 1.0, on_fallback=on_fallback)


RMS = Swap("RMS norm", _rms_norms, _rms_methods, _warm_up_rms)
MODULATED = Swap("modulated layer norm", _modulated_norms, _modulated_methods, _warm_up_modulated)
