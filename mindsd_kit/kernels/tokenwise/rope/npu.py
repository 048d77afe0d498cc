"""RoPE on `npu_rotary_mul`."""

import math
from collections.abc import Callable

import torch

from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.kernels.first_use import Comparison, SeededTensors
from mindsd_kit.kernels.tokenwise.rope import reference

_NAME = "npu_rotary_mul"
# The axes that the tables may share, in BNSD, BSND or SBND. Only the `half` form takes the later ones.
_OVER_BATCH_AND_HEADS = ((0, 1), (0, 2), (1, 2))
_OVER_HEADS_OR_NOTHING = ((1,), (2,), ())


def _refusal(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> str | None:
    if reason := vendor.why_unusable(_NAME, x, (*vendor.HALF_TYPES, torch.float32)):
        return reason
    layouts = _OVER_BATCH_AND_HEADS if interleaved else (*_OVER_BATCH_AND_HEADS, *_OVER_HEADS_OR_NOTHING)
    fits = any(
        cos.shape == tuple(1 if axis in shared else n for axis, n in enumerate(x.shape))
        and math.prod(x.shape[axis] for axis in shared) < 1000
        for shared in layouts
    )
    if not fits or x.shape[3] >= 896:
        return (
            f"{_NAME} takes a head size below 896 and batch × heads below 1000, "
            "and in the interleaved form one table for all samples and heads"
        )
    return None


def _rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    # It takes one dtype. Rounding the tables adds as much error as rounding the result; widening x would move far more.
    inputs = (tensor.to(x.dtype).contiguous() for tensor in (x, cos, sin))
    return vendor.operator(_NAME)(*inputs, "interleave" if interleaved else "half")


def _case(run: Callable[..., torch.Tensor], draw: SeededTensors, size: int, interleaved: bool) -> list[Comparison]:
    x, comparisons = draw.normal(2, 3, 37, size), list[Comparison]()
    for shape in ((1, 1, 37, size), (1, 3, 1, size)):
        angles = draw.normal(*shape)
        tables = angles.cos(), angles.sin()
        comparisons.append((run(*draw.send(x, *tables), interleaved), reference.rope(x.float(), *tables, interleaved)))
    return comparisons


ROPE = Kernel(_NAME, "npu", _rope, _refusal, _case)
