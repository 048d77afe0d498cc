"""RainFusion 1: class each head, on every call, as temporal, spatial or textural.

A temporal head attends a band of nearby positions in every frame, a spatial head a band of nearby frames, and a
textural head a lattice of keys spread over the whole video. Query heads that share keys share a class.
"""

import dataclasses
import math
from collections.abc import Hashable

import torch

from mindsd_kit.config.options import RainFusionV1Options
from mindsd_kit.kernels.ordering import without_autocast
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.arrangement import Arrangement
from mindsd_kit.sparse.planning.orders import GridOrder, StaticOrder, lattice_order, static_order, window_order
from mindsd_kit.sparse.planning.request import PlanRequest

_SAMPLED_QUERIES, _SAMPLED_KEYS = 128, 1024
_WHOLE = 2**31  # a window side that covers any grid


def plan(request: PlanRequest, options: RainFusionV1Options) -> BlockPlan:
    start, (frames, height, width) = request.layout.first_grid()
    # A band would hide reference images, which come after the video's tokens, from most of those.
    references = torch.arange(request.layout.length, device=request.q.device) >= start + frames * height * width

    def arranged(grid_order: GridOrder, argument: Hashable) -> Arrangement:
        static = static_order(
            request.layout.spans, grid_order, argument, options.protect_first_frame, references.device
        )
        return Arrangement.of(request, StaticOrder(static.order, static.protected | references))

    by_frame, by_position = arranged(window_order, (1, 1, 1)), arranged(window_order, (_WHOLE, 1, 1))
    on_lattice = arranged(lattice_order, max(2, math.ceil(1 / request.kept_share)))

    tokens = torch.arange(start, start + frames * height * width, device=request.q.device)
    # Temporal heads are those that stay local within a frame; the last is never a conditioning frame.
    temporal = _recall(request, tokens[-height * width :]) >= options.recall
    textural = ~temporal & (_recall(request, tokens[:: math.ceil(len(tokens) / _SAMPLED_KEYS)]) < options.recall)

    free = by_frame.free_key_blocks().sum(dim=3, keepdim=True)  # They come first, in every order.
    keep = request.blocks_to_keep(free).int()
    q_block, k_block = request.block_size
    middles = torch.arange(q_block // 2, request.layout.length + q_block // 2, q_block, device=free.device)[:, None]
    first = _band_start(middles.int() // k_block, keep, free)
    first = torch.where(_per_query_head(textural, request)[..., None], 0, first)
    blocks = torch.arange(math.ceil(request.layout.length / k_block), device=free.device)

    order = torch.where(temporal, by_position.order, by_frame.order)
    return dataclasses.replace(
        by_frame.plan((first <= blocks) & (blocks < first + keep)),
        query_order=_per_query_head(order, request),
        key_order=torch.where(textural, on_lattice.order, order),
    )


def _band_start(centre: torch.Tensor, width: torch.Tensor | int, total: torch.Tensor | int) -> torch.Tensor:
    """Where a band around `centre` starts, once shifted inwards at the borders."""
    return (centre - width // 2).clamp(min=0).clamp(max=total - width)


def _per_query_head(x: torch.Tensor, request: PlanRequest) -> torch.Tensor:
    return x.repeat_interleave(request.q.shape[1] // request.k.shape[1], dim=1)


def _recall(request: PlanRequest, tokens: torch.Tensor) -> torch.Tensor:
    """The softmax mass inside the band, when `tokens` attend only each other, as `[B, key heads, 1]`."""
    rows = torch.arange(0, len(tokens), math.ceil(len(tokens) / _SAMPLED_QUERIES), device=tokens.device)
    width = request.blocks_to_keep(len(tokens))
    offsets = torch.arange(len(tokens), device=tokens.device) - _band_start(rows, width, len(tokens))[:, None]
    q = request.q[:, :, tokens[rows]].float().unflatten(1, (request.k.shape[1], -1))
    with without_autocast(q.device):
        logits = q @ request.k[:, :, None, tokens].float().mT * request.scale

    key_mask = request.layout.key_mask
    real = torch.ones_like(tokens, dtype=torch.bool)[None] if key_mask is None else key_mask.index_select(1, tokens)
    weights = logits.masked_fill(~real[:, None, None, None], -math.inf).softmax(dim=4)
    inside = (weights * ((offsets >= 0) & (offsets < width))).sum(dim=4)
    counted = real.index_select(1, rows)[:, None, None]
    return inside.masked_fill(~counted, 0).mean(dim=2).sum(dim=2, keepdim=True) / counted.sum(dim=3).clamp(min=1)
