"""The first-use case of the attention kernels."""

from collections.abc import Callable
from dataclasses import replace

import torch

from mindsd_kit.kernels.attention import reference
from mindsd_kit.kernels.first_use import Comparison, SeededTensors
from mindsd_kit.plan import BlockPlan, block_count

# A kernel rounds its weights against a running peak and the reference against the final one: about 0.02 apart.
_LIMIT_IN_8_BITS = 0.06
_LONG_SUM = 24_576  # keys


def ragged_plans(
    attend: Callable[..., None],
    draw: SeededTensors,
    head_size: int,
    value_size: int,
    precision: str,
    launch: int = 0,
    fine_blocks: tuple[int, int] = (128, 128),
) -> list[Comparison]:
    """Ragged, batched, grouped and partly selected: once plain, and once with orders, padding and summaries."""
    keys = 1836 if draw.device.type == "cuda" else 300  # A GPU's pipeline stages must wrap around.
    q, k, v = draw.normal(2, 2, 150, head_size), draw.normal(2, 1, keys, head_size), draw.normal(2, 1, keys, value_size)
    scale = 1.5 * head_size**-0.5
    extras = (draw.order(2, 2, 150), draw.order(2, 1, keys), torch.tensor([keys, keys - 130], device="cpu"), 32)
    comparisons: list[Comparison] = []
    for blocks, others in (((128, 128), ()), (fine_blocks, extras)):
        mask = draw.flags(2, 2, block_count(150, blocks[0]), block_count(keys, blocks[1]))
        mask[0, 0, 0] = False
        plan = BlockPlan(mask, blocks, *others, precision=precision, launch=launch)  # type: ignore[misc]
        if others:
            plan = replace(plan, summary_gain=draw.normal(2, 1, block_count(keys, 32)).float().abs())
        comparisons += _compare(attend, draw, (q, k, v), plan, scale)
    if precision == "8bit" and draw.device.type == "cuda":
        comparisons += long_sum(attend, draw, head_size, value_size, fine_blocks, launch)
    return comparisons


def long_sum(
    attend: Callable[..., None],
    draw: SeededTensors,
    head_size: int,
    value_size: int,
    blocks: tuple[int, int],
    launch: int = 0,
) -> list[Comparison]:
    """So many keys in 8 bits that a GPU merges two launches."""
    keys = _LONG_SUM
    qkv = draw.normal(1, 1, 20, head_size), draw.normal(1, 1, keys, head_size), draw.normal(1, 1, keys, value_size)
    everything = torch.ones(1, 1, 1, block_count(keys, blocks[1]), dtype=torch.bool, device="cpu")
    return _compare(attend, draw, qkv, BlockPlan(everything, blocks, precision="8bit", launch=launch), head_size**-0.5)


def _compare(
    attend: Callable[..., None], draw: SeededTensors, qkv: tuple[torch.Tensor, ...], plan: BlockPlan, scale: float
) -> list[Comparison]:
    q, k, v = qkv
    expected, expected_lse = reference.compute(q, k, v, plan, scale)
    out, lse = draw.send(q.new_full(expected.shape, torch.nan), torch.full_like(expected_lse, torch.nan))
    attend(*draw.send(q, k, v), plan.to(draw.device), scale, out, lse)
    return [(out, expected, _LIMIT_IN_8_BITS) if plan.precision == "8bit" else (out, expected), (lse, expected_lse)]
