"""Norms on Ascend's fused operators, each of which reads and writes its input once."""

from collections.abc import Callable

import torch

from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.kernels.first_use import Comparison, SeededTensors
from mindsd_kit.kernels.tokenwise.norm import reference

_DTYPES = (*vendor.HALF_TYPES, torch.float32)
_CASE_EPS = 0.5  # large, so that a lost or misplaced one shows


def _rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    gamma = x.new_ones(x.shape[-1]) if weight is None else weight.to(x.dtype)
    return vendor.operator("npu_rms_norm")(x.reshape(-1, x.shape[-1]), gamma, eps)[0].view(x.shape)


def _rms_case(run: Callable[..., torch.Tensor], draw: SeededTensors, size: int) -> list[Comparison]:
    x, weight = draw.normal(2, 37, size), draw.normal(size)
    return [(run(*draw.send(x, weight), _CASE_EPS), reference.rms_norm(x.float(), weight, _CASE_EPS))]


def _layer_norm(x: torch.Tensor, gain: torch.Tensor, shift: torch.Tensor, eps: float) -> torch.Tensor:
    """torch_npu runs `native_layer_norm` on CANN's fused LayerNorm, which takes float32 weights with any input."""
    size = x.shape[-1]
    if gain.numel() == shift.numel() == size:  # One modulation for all tokens can be the norm's own weight and bias.
        out = torch.native_layer_norm(x, [size], gain.flatten().float(), shift.flatten().float(), eps)[0]
    else:
        out = torch.addcmul(shift.to(x.dtype), torch.native_layer_norm(x, [size], None, None, eps)[0], gain.to(x.dtype))
    return out.to(x.dtype)  # Autocast widens it.


def _layer_refusal(x: torch.Tensor, *_: object) -> str | None:
    if x.device.type != "npu" or x.dtype not in _DTYPES:
        return f"native_layer_norm needs npu tensors of at most 32 bits, not {x.dtype} on {x.device.type}"
    return None


def _layer_case(run: Callable[..., torch.Tensor], draw: SeededTensors, size: int) -> list[Comparison]:
    x, comparisons = draw.normal(2, 37, size) + 1, list[Comparison]()
    for samples in (1, 2):
        gain, shift = draw.normal(2, samples, 1, size)
        expected = reference.layer_norm(x.float(), gain, shift, _CASE_EPS)
        comparisons.append((run(*draw.send(x, gain, shift), _CASE_EPS), expected))
    return comparisons


RMS_NORM = Kernel(
    "npu_rms_norm", "npu", _rms_norm, lambda x, *_: vendor.why_unusable("npu_rms_norm", x, _DTYPES), _rms_case
)
LAYER_NORM = Kernel("native_layer_norm", "npu", _layer_norm, _layer_refusal, _layer_case)
