"""The torch operators that an Ascend A2 runs on its AI Cores, and in which dtypes. Any other counts as AI CPU work.

CANN chooses by a list of dtypes in each operator's `op_api` source, in its ops-math and ops-nn repositories. Read that
list before you add an entry. Not every entry was confirmed there: plain float arithmetic, copies, logic, `index`,
`minimum` and `maximum` are assumed to be like their neighbours.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
_WORDS = _FLOATS | {torch.int32}
_WIDE = _WORDS | {torch.int64}
_BYTES = {torch.int8, torch.uint8}
_ALL = _WIDE | _BYTES | {torch.bool}

_NAMES_AND_DTYPES = {
    "_to_copy cat clone copy fill index_select stack zero": _ALL,
    "full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like": _ALL,
    "any all bitwise_and bitwise_not bitwise_or logical_and logical_not logical_or": {torch.bool},
    "_softmax abs baddbmm bmm ceil div exp lerp linalg_vector_norm linspace log logaddexp mean mm": _FLOATS,
    "nan_to_num neg pow reciprocal round sigmoid smooth_l1_loss sort sqrt std topk": _FLOATS,
    "addcmul cumsum": _WORDS,
    "arange clamp index index_copy max remainder sum": _WIDE,
    "add amax eq gather ge gt le lt maximum minimum ne prod rsub sub where": _WIDE | _BYTES,
    "floor_divide scatter": _WORDS | _BYTES,
    "constant_pad_nd": _WORDS | {torch.int8},
    "flip": _WIDE - {torch.bfloat16},
    "masked_fill": _WORDS | {torch.int8, torch.bool},
    "mul": _ALL,
}
_DTYPES = {name: dtypes for names, dtypes in _NAMES_AND_DTYPES.items() for name in names.split()}
_COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
# A gather outside `_WORDS` also needs a row that fits the core's buffer, or else a small source or few indices.
_BUFFER_BYTES, _SMALL_SOURCE_BYTES, _FEW_INDICES = 190 * 1024, 3000 * 1024, 2000


def runs_on_ai_core(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], inputs: Sequence[torch.Tensor], result: torch.Tensor
) -> bool:
    """Also False for an integer `add` with `alpha`, which runs there, but in float32."""
    dtype = inputs[0].dtype if name in _COMPARISONS else result.dtype
    if dtype not in _DTYPES.get(name, ()) or any(x.dtype == torch.float64 and x.ndim for x in inputs):
        return False
    if name == "gather" and dtype not in _WORDS:
        source, dim, index = args[:3]
        return _rows_fit(source, dim, index) or source.nbytes <= _SMALL_SOURCE_BYTES or index.numel() <= _FEW_INDICES
    return dtype in _FLOATS or kwargs.get("alpha", 1) == 1


def _rows_fit(source: torch.Tensor, dim: int, index: torch.Tensor) -> bool:
    """A core takes as many rows together as make its results fill whole blocks of 32 bytes."""
    size, taken = source.element_size(), index.shape[dim]
    rows = 32 // math.gcd(32, taken * size)
    return rows * (source.shape[dim] * size + taken * (size + index.element_size())) < _BUFFER_BYTES
