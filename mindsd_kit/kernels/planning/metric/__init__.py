"""`METRIC(x, order, count, heads, centred, scale)`: the second moment of some of the first `count` ordered tokens.

It is float32 `[B, heads, D, D]`, pooled over each run of `N / heads` heads. `order` is `[B or 1, 1, S]`, and `count`
`[B or 1]`. Under the queries' metric M, a difference d between keys changes a logit by dᵀ·M·d in the mean square.
"""

from typing import Any

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.kernels.planning.metric import npu, reference


def _example(draw: SeededTensors, size: int) -> tuple[Any, ...]:
    return draw.normal(2, 2, 90, size) + 1, draw.order(2, 1, 90), torch.tensor([90, 37], device="cpu"), 1, True, 0.5


CASE = records.like_reference(reference.metric, _example, 1e-2)
METRIC: Operator[torch.Tensor] = Operator(
    records.reference_kernel(reference.metric),
    [records.triton_kernel("metric", CASE), records.npu_kernel(npu.metric, CASE)],
)
