"""MindIE-SD's `ada_bsa`: in the model's order, keep the heaviest key blocks up to a share of the attention."""

import math

import torch
import torch.nn.functional as F

from mindsd_kit.config.options import AdaBsaOptions
from mindsd_kit.kernels.ordering import reorder, without_autocast
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.arrangement import Arrangement, in_blocks
from mindsd_kit.sparse.planning.orders import static_order, window_order
from mindsd_kit.sparse.planning.request import PlanRequest

_STRIDE = 8
_SCORES_AT_ONCE = 2**24  # per sample; a long video has some 10**8 for each head


def plan(request: PlanRequest, options: AdaBsaOptions) -> BlockPlan:
    q, k = request.q, request.k
    tokens = Arrangement.of(request, static_order(request.layout.spans, window_order, (1, 1, 1), False, q.device))
    q, k = (reorder(x, tokens.order).masked_fill_(~tokens.real[..., None], 0) for x in (q, k))
    mass = _block_mass(request, q, k, tokens.real, causal=False)
    return tokens.plan(_select(request, options, mass, tokens.free_key_blocks()))


def plain_mask(
    q: torch.Tensor, k: torch.Tensor, options: AdaBsaOptions, sparsity: float, block: int, scale: float, causal: bool
) -> torch.Tensor:
    """The block mask for calls that no token layout describes: causal ones, and those whose lengths differ."""
    request = PlanRequest(q.detach(), k.detach(), TokenLayout((Span(k.shape[2]),)), sparsity, (block, block), scale)
    real = torch.ones(1, 1, k.shape[2], dtype=torch.bool, device=k.device)
    mass = _block_mass(request, request.q, request.k, real, causal)
    visible = torch.ones_like(mass[:1, :1], dtype=torch.bool)
    return _select(request, options, mass, visible.tril() if causal else visible)


def _block_mass(
    request: PlanRequest, q: torch.Tensor, k: torch.Tensor, real: torch.Tensor, causal: bool
) -> torch.Tensor:
    """Estimated attention between blocks, `[B, N, query blocks, key blocks]`, as in XAttention.

    The mean logit on the antidiagonal of a small tile stands for the tile: it meets each row and column once.
    """
    stride = math.gcd(_STRIDE, *request.block_size)
    tile_rows, tile_columns = (block // stride for block in request.block_size)

    def tiled(x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, (0, 0, 0, -x.shape[2] % stride)).unflatten(2, (-1, stride))

    keys = tiled(k).flatten(3).float()
    hidden = ~in_blocks(real, stride).any(dim=3)[:, :, None]
    places = torch.arange(keys.shape[2], device=k.device)
    step = max(_SCORES_AT_ONCE // (q.shape[1] * tile_rows * len(places)), 1) * request.block_size[0]
    parts = []
    for start in range(0, q.shape[2], step):
        queries = tiled(q[:, :, start : start + step]).float().flip(3).flatten(3) * (request.scale / stride)
        grouped = queries.unflatten(1, (k.shape[1], -1))
        with without_autocast(q.device):
            logits = (grouped.flatten(2, 3) @ keys.mT).unflatten(2, grouped.shape[2:4]).flatten(1, 2)
        logits.masked_fill_(hidden, -math.inf)
        if causal:
            logits.masked_fill_(places > places[start // stride : (start + step) // stride, None], -math.inf)
        per_key_block = in_blocks(logits.softmax(dim=3), tile_columns).sum(dim=4)
        parts.append(in_blocks(per_key_block.mT, tile_rows).sum(dim=4).mT)
    return torch.cat(parts, dim=2).nan_to_num()


def _select(request: PlanRequest, options: AdaBsaOptions, mass: torch.Tensor, free: torch.Tensor) -> torch.Tensor:
    """Of the `free` blocks, the sink and the recent ones, and on top the heaviest of the rest."""
    rank = free.cumsum(dim=3, dtype=torch.int32)
    fixed = torch.zeros_like(free)
    if options.keep_sink:
        fixed = fixed | (rank == 1)
    if options.keep_recent:
        fixed = fixed | (rank == rank[..., -1:]) | _own_blocks(request)
    rest = free & ~fixed

    heaviest, ranked = torch.where(rest, mass, -1).sort(dim=3, descending=True, stable=True)
    count = request.blocks_to_keep(rest.sum(dim=3, keepdim=True))
    if options.cdf_threshold < 1:  # At 1, rounding must not drop the lightest blocks.
        reached = heaviest.clamp(min=0).cumsum(dim=3)
        count = count.minimum((reached < options.cdf_threshold * reached[..., -1:]).sum(dim=3, keepdim=True) + 1)
    taken = torch.arange(mass.shape[3], device=mass.device) < count
    chosen = torch.zeros_like(ranked, dtype=torch.int8).scatter(3, ranked, taken.view(torch.int8).expand_as(ranked))
    return chosen.view(torch.bool) | (free & fixed)


def _own_blocks(request: PlanRequest) -> torch.Tensor:
    """`[query blocks, key blocks]`: True where the two share a position."""
    q, k, (q_block, k_block) = request.q, request.k, request.block_size
    rows = torch.arange(0, q.shape[2], q_block, device=q.device)[:, None]
    columns = torch.arange(0, k.shape[2], k_block, device=q.device)
    return (columns < rows + q_block) & (rows < columns + k_block)
