"""Runs a user's own generator, and adds the protection and padding that every method honours."""

from collections.abc import Callable
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError
from mindsd_kit.plan import BlockPlan, block_count
from mindsd_kit.sparse.planning.arrangement import Arrangement
from mindsd_kit.sparse.planning.orders import StaticOrder
from mindsd_kit.sparse.planning.request import PlanRequest

Generator = Callable[..., torch.Tensor]


def plan(name: str, generator: Generator, request: PlanRequest, options: dict[str, Any]) -> BlockPlan:
    layout = request.layout
    start, grid = layout.first_grid()
    length = grid[0] * grid[1] * grid[2]
    q, k = (x[:, :, start : start + length] for x in (request.q, request.k))
    if layout.key_mask is not None:
        q, k = (torch.where(layout.key_mask[:, None, start : start + length, None], x, 0) for x in (q, k))

    mask = generator(q, k, grid=grid, block_size=request.block_size, sparsity=request.sparsity, **options)
    if not isinstance(mask, torch.Tensor):
        raise ArgumentError(f"method {name!r} returned {type(mask).__name__}; it must return a bool block mask")
    mask = mask[(None,) * (4 - mask.ndim)].to(q.device)
    try:
        BlockPlan(mask, request.block_size).check_fits(q, k)
    except ArgumentError as error:
        raise ArgumentError(f"method {name!r} returned a wrong mask: {error}") from None

    positions = torch.arange(layout.length, device=q.device)
    off_grid = (positions < start) | (positions >= start + length)
    tokens = Arrangement.of(request, StaticOrder((positions + start) % layout.length, off_grid))
    # Protected and padded tokens have left their blocks. A new block keeps what any of its tokens kept.
    rows, columns = (_origins(tokens.order - start, length, block) for block in request.block_size)
    return tokens.plan(rows @ mask.float() @ columns.mT > 0)


def _origins(grid_tokens: torch.Tensor, length: int, block: int) -> torch.Tensor:
    """`[B or 1, 1, new blocks, the generator's blocks]`: 1 where they share a token."""
    tokens = grid_tokens.shape[2]
    new, old = block_count(tokens, block), block_count(length, block)
    origin = torch.where((grid_tokens >= 0) & (grid_tokens < length), grid_tokens // block, old)
    pair = torch.arange(tokens, device=origin.device) // block * (old + 1) + origin
    shared = torch.zeros(len(origin), 1, new * (old + 1), dtype=torch.float32, device=origin.device).scatter(
        2, pair, 1.0
    )
    return shared.unflatten(2, (new, old + 1))[..., :old]
