"""Sliding tile attention: each tile attends a 3D window of tiles around it, shifted inwards at the borders."""

import math

import torch

from mindsd_kit.config.options import WindowOptions
from mindsd_kit.layout import Grid
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.arrangement import Arrangement, add_blocks, in_blocks
from mindsd_kit.sparse.planning.orders import cells, snake_order, static_order
from mindsd_kit.sparse.planning.request import PlanRequest

_VIDEO_TILE, _IMAGE_TILE = (2, 8, 8), (1, 8, 16)  # one block each


def plan(request: PlanRequest, options: WindowOptions) -> BlockPlan:
    layout, device = request.layout, request.q.device
    tile = options.tile or (_VIDEO_TILE if layout.first_grid()[1][0] > 1 else _IMAGE_TILE)
    tokens = Arrangement.of(request, static_order(layout.spans, snake_order, tile, options.protect_first_frame, device))

    # Each token's tile, and how many tiles its grid has, by position: [B or 1, 1, 3, S].
    per_span = [_tiles(span.grid or (1, 1, span.length), tile, device) for span in layout.spans]
    place, count = (torch.cat(parts)[tokens.order].mT for parts in zip(*per_span, strict=True))
    if options.window is None:
        return add_blocks(request, tokens.protected_plan, _closeness(request, place, count), request.kept_share)

    reach = torch.stack([count[:, :, i].clamp(max=math.ceil(options.window[i] / tile[i])) for i in range(3)], dim=2)
    first = (place - reach // 2).clamp(min=0).minimum(count - reach)
    q_block, k_block = request.block_size
    # A block that straddles tiles gets the box around all their windows.
    begins_in_time = _lowest(first, q_block)[..., None] <= _highest(place, k_block)[..., None, :]
    ends_in_time = _highest(first + reach, q_block)[..., None] > _lowest(place, k_block)[..., None, :]
    return tokens.plan((begins_in_time & ends_in_time).all(dim=2))


def _tiles(grid: Grid, tile: Grid, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    place = cells(grid, tile, device)
    return place, (place[-1] + 1).expand_as(place)


def _highest(x: torch.Tensor, block: int) -> torch.Tensor:
    return in_blocks(x, block).amax(dim=-1)


def _lowest(x: torch.Tensor, block: int) -> torch.Tensor:
    top = x.max()  # `in_blocks` fills up with zeros, which must not win
    return top - _highest(top - x, block)


def _closeness(request: PlanRequest, place: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """Scores whose best blocks form the window that `sparsity` leaves room for, with the grid's proportions."""
    q_block, k_block = request.block_size
    middle = (place + 0.5) / count
    axes = (count[..., :1] > 1).sum(dim=2, keepdim=True).clamp(min=1)
    half = 0.5 * float(request.kept_share) ** (1 / axes)

    def block_middles(block: int) -> torch.Tensor:
        return in_blocks(middle, block).sum(dim=-1) / in_blocks(torch.ones_like(middle), block).sum(dim=-1)

    queries, keys = block_middles(q_block), block_middles(k_block)[..., None, :]
    from_window = (queries.clamp(half, 1 - half)[..., None] - keys).abs().amax(dim=2)
    from_query = (queries[..., None] - keys).abs().sum(dim=2)
    own_block = torch.arange(queries.shape[-1], device=place.device).int()[:, None] * q_block // k_block
    is_own = own_block == torch.arange(keys.shape[-1], device=place.device)
    return torch.where(is_own, 1.0, -from_window - 1e-3 * from_query).float()
