"""W8A8 on Ascend: torch_npu rounds each token to int8, and multiplies with the scales and the bias in one operator."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import REFERENCE, Kernel, Operator
from mindsd_kit.kernels.first_use import Comparison, SeededTensors
from mindsd_kit.quantization.rounding import Rounded, rotate, round_weight

_WIDEST = 65_535
_CASE_LIMIT = 0.03  # The tokens' rounding gives about 0.01.


def _widened(x: torch.Tensor, weight: Rounded, bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(x, weight.widened(x.dtype), bias)


def _w8a8(x: torch.Tensor, weight: Rounded, bias: torch.Tensor | None) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    codes, scale = vendor.operator("npu_dynamic_quant")(rotate(rows, weight.rotation) if weight.rotation else rows)
    bias = None if bias is None else bias.detach().float()  # float32 suits both half types
    out = vendor.operator("npu_quant_matmul")(
        codes, weight.codes.T, weight.scale.flatten(), pertoken_scale=scale, bias=bias, output_dtype=x.dtype
    )
    return out.view(*x.shape[:-1], -1)


def _refusal(x: torch.Tensor, weight: Rounded, *_: object) -> str | None:
    too_wide = f"npu_quant_matmul takes widths up to {_WIDEST}" if max(weight.codes.shape) > _WIDEST else None
    return vendor.why_unusable("npu_quant_matmul", x, vendor.HALF_TYPES) or too_wide


def _case(run: Callable[..., torch.Tensor], draw: SeededTensors, size: int) -> list[Comparison]:
    """With a row of zeros, for which the vendor documents no result."""
    x, bias = draw.normal(2, 19, size) * draw.normal(2, 19, 1), draw.normal(48) * size**0.5
    weight = round_weight(draw.normal(48, size) * draw.normal(48, 1), torch.int8)
    x[0, 0] = 0
    sent, codes, scale, sent_bias = draw.send(x, weight.codes, weight.scale, bias)
    result = run(sent, Rounded(codes, scale, torch.int8), sent_bias)
    return [(result, _widened(x.float(), weight, bias.float()), _CASE_LIMIT)]


INT8_LINEAR = Operator(
    Kernel("a widened linear layer", REFERENCE, _widened), [Kernel("npu_quant_matmul", "npu", _w8a8, _refusal, _case)]
)


@torch.compiler.disable
def linear(x: torch.Tensor, weight: Rounded, bias: torch.Tensor | None) -> torch.Tensor:
    return INT8_LINEAR(x, weight, bias)
