"""`PROBE(q, k, v, entry, plan, levels, scale)`: what a few query rows would get under each of several nested masks.

It returns float32 `[B, N, rows, levels, D]`. `entry` is uint8 `[B, N, rows, key blocks]`: the level from which each
row keeps each block. Of the plan, only what it says about keys counts: their order, lengths, blocks and summaries.
"""

from typing import Any

import torch

from mindsd_kit.kernels import records
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.kernels.first_use import SeededTensors, Variant
from mindsd_kit.kernels.planning.probe import cpu, reference
from mindsd_kit.plan import BlockPlan, block_count


def _example(
    draw: SeededTensors,
    size: int,
    value_size: int,
    order_type: torch.dtype,
    k_block: int,
    summary_size: int,
    has_gain: bool,
) -> tuple[Any, ...]:
    q, k, v = draw.normal(2, 2, 9, size), draw.normal(2, 1, 150, size), draw.normal(2, 1, 150, value_size)
    entry, lengths = draw.flags(2, 2, 9, block_count(150, k_block)), torch.tensor([150, 70], device="cpu")
    gain = draw.normal(2, 1, block_count(150, summary_size)).float().abs() if has_gain else None
    order = draw.order(2, 1, 150).to(order_type)
    plan = BlockPlan(entry, (1, k_block), None, order, lengths, summary_size, summary_gain=gain)
    return q, k, v, entry.to(torch.uint8), plan, 2, 1.5 * size**-0.5


def _variant(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: object, plan: BlockPlan, *__: object) -> Variant:
    blocks = plan.block_size[1], plan.summary_size, plan.summary_gain is not None
    return q.shape[3], v.shape[3], records.key_order_type(plan), *blocks


CASE = records.like_reference(reference.probe, _example, 2e-2)
PROBE: Operator[torch.Tensor] = Operator(
    records.reference_kernel(reference.probe),
    [records.native_kernel(cpu.probe), records.triton_kernel("probe", CASE)],
    _variant,
)
