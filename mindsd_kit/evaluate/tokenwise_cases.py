"""The precision cases of the norms and of RoPE, each with its formula in float64."""

import functools

import torch

from mindsd_kit import layers
from mindsd_kit.evaluate.cases import CaseResult, PrecisionCase
from mindsd_kit.kernels.first_use import SeededTensors

_EPS = 0.05  # large, so that a lost or misplaced one shows


def _rms_norm(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    x, weight = draw.normal(2, 75, 3, 72), draw.normal(72)
    expected = x.double() / (x.double().square().mean(dim=3, keepdim=True) + _EPS).sqrt() * weight.double()
    sent_x, sent_weight = draw.send(x, weight)
    return CaseResult(layers.rms_norm(sent_x, sent_weight, _EPS, backend=backend), expected)


def _modulated_layer_norm(draw: SeededTensors, layout: str, backend: str, samples: int) -> CaseResult:
    x, (scale, shift) = draw.normal(2, 75, 200) + 1, draw.normal(2, samples, 1, 200)
    variance, mean = torch.var_mean(x.double(), dim=2, correction=0, keepdim=True)
    expected = (x.double() - mean) / (variance + _EPS).sqrt() * (1 + scale.double()) + shift.double()
    sent_x, sent_scale, sent_shift = draw.send(x, scale, shift)
    return CaseResult(layers.modulated_layer_norm(sent_x, sent_scale, sent_shift, _EPS, backend=backend), expected)


def _rope(draw: SeededTensors, layout: str, backend: str, mode: str) -> CaseResult:
    x, angles = draw.normal(2, 3, 75, 72), 3 * draw.normal(75, 36).float()
    pairs = (slice(36), slice(36, None)) if mode == "half" else (slice(0, None, 2), slice(1, None, 2))
    turned = torch.complex(*(x.double()[..., part] for part in pairs)) * (1j * angles.double()).exp()
    expected = torch.empty_like(x, dtype=torch.float64)
    expected[..., pairs[0]], expected[..., pairs[1]] = turned.real, turned.imag
    if layout == "BSND":
        x, expected = x.transpose(1, 2), expected.transpose(1, 2)
    sent_x, cos, sin = draw.send(x, angles.cos(), angles.sin())
    return CaseResult(layers.rope(sent_x, cos, sin, mode=mode, layout=layout, backend=backend), expected)


_BACKENDS = ("reference", "npu")
TOKENWISE_CASES = (
    PrecisionCase("rms_norm", "BSND", _rms_norm, _BACKENDS),
    *(
        PrecisionCase(name, "BSC", functools.partial(_modulated_layer_norm, samples=samples), _BACKENDS)
        for name, samples in (("modulated_layer_norm", 1), ("modulated_layer_norm by sample", 2))
    ),
    *(
        PrecisionCase(f"rope, {mode}", layout, functools.partial(_rope, mode=mode), _BACKENDS)
        for mode, layout in (("half", "BNSD"), ("interleaved", "BSND"))
    ),
)
