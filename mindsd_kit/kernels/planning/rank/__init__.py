"""`RANK(q, stats, scale)`: what skipping each block would cost, float32 `[B, N, query blocks, key blocks]`.

A block's priority is never negative. It is the sum over its groups of their share of the attention, times the distance
of their values from the output if there are values, times the variance of their logits if there is a key metric.
The plan's `summary_gain`, which follows from those variances, is returned too: None without a key metric.
A kernel may estimate all this from a sample of the tokens, and leave the values out.
"""

from typing import Any

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import REFERENCE, Operator, Route
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.kernels.planning.rank import npu, reference
from mindsd_kit.kernels.planning.rank.block_stats import BlockStats
from mindsd_kit.plan import BlockPlan

_MAX_GROUPS_IN_A_BLOCK = 32


def _example(draw: SeededTensors, size: int, value_size: int | None, has_metric: bool, groups: int) -> tuple[Any, ...]:
    q, k = draw.normal(2, 2, 299, size) * 2, draw.normal(2, 1, 299, size)
    v = draw.normal(2, 1, 299, value_size) if value_size else None
    metric = draw.normal(2, 1, size).float().abs().diag_embed() * 7 / size if has_metric else None
    order, lengths = draw.order(2, 1, 299), torch.tensor([299, 130], device="cpu")
    plan = BlockPlan(draw.flags(1, 1, 1, 1), (64, 4 * groups), order, order, lengths, summary_size=4)
    return q, BlockStats(q, k, v, plan, metric, Route(REFERENCE)), 2 * size**-0.5


def _variant(q: torch.Tensor, stats: BlockStats, scale: float) -> tuple[Any, ...]:
    value_size = None if stats.v is None else stats.v.shape[3]
    return q.shape[3], value_size, stats.key_metric is not None, stats.plan.block_size[1] // stats.group


def _limit(q: torch.Tensor, stats: BlockStats, scale: float) -> str | None:
    if (k_block := stats.plan.block_size[1]) > _MAX_GROUPS_IN_A_BLOCK * stats.group:
        return f"it takes key blocks of up to {_MAX_GROUPS_IN_A_BLOCK} summaries, not of {k_block} keys"
    return records.head_size_limit(q)


CASE = records.like_reference(reference.rank, _example, 2e-2)
_SAMPLED_CASE = records.like_reference(npu.rank, _example, 2e-2)  # An estimate can only be held against itself.
RANK: Operator[tuple[torch.Tensor, torch.Tensor | None]] = Operator(
    records.reference_kernel(reference.rank),
    [records.triton_kernel("rank", CASE, _limit), records.npu_kernel(npu.rank, _SAMPLED_CASE)],
    _variant,
)
