"""`SELECT(scores, fixed, lengths, k_block, share, threshold)`: the bool block mask, shaped as the float32 `scores`.

A row keeps its `fixed` blocks, which may be shared over the first three axes. Of the others, it keeps the best
`share`, a Fraction, rounded up; ties go to the first, so the count is exact. It also keeps every block whose score
reaches its `threshold`, which is None or `[B, N, rows, 1]`. Blocks past `lengths` are never kept.
"""

from fractions import Fraction
from typing import Any

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.kernels.planning.select import npu, reference


def _example(draw: SeededTensors, size: str, has_threshold: bool) -> tuple[Any, ...]:
    scores, fixed = (draw.normal(2, 2, 5, 150) * 8).round(), draw.normal(2, 1, 5, 150) > 1
    threshold = draw.normal(2, 2, 5, 1) * 8 if has_threshold else None
    return scores, fixed, torch.tensor([600, 333], device="cpu"), 4, Fraction(3, 10), threshold


CASE = records.like_reference(reference.select, _example, 0.0)
SELECT: Operator[torch.Tensor] = Operator(
    records.reference_kernel(reference.select),
    [records.triton_kernel("select", CASE, limit=lambda *_: None), records.npu_kernel(npu.select, CASE)],
    variant=lambda *arguments: ("any", arguments[-1] is not None),
)
