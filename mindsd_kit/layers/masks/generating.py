"""A method's block mask, for a user to look at."""

from collections.abc import Sequence

import torch

from mindsd_kit import arguments
from mindsd_kit.layers.tensor_layouts import heads_first
from mindsd_kit.sparse.methods.table import plan_blocks


def generate(
    method: str,
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    grid: Sequence[int],
    sparsity: float,
    block_size: Sequence[int] = (128, 128),
    text_len: int = 0,
    text_position: str = "first",
    **options: object,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The blocks that `method` keeps for BNSD `q` and `k`. Arguments are as for `sparse_attention`.

    Returns:
        `(block_mask, query_order, key_order)`. The mask is bool `[B, N, query blocks, key blocks]`, over the
        reordered tokens: position i holds token `order[..., i]`. An order is `[S]` when every sample and head
        shares it, and `[B, N, S]` otherwise.
    """
    q, k, _ = heads_first(q, k, k, "BNSD")
    layout = arguments.token_layout(q, k, grid, text_len, text_position)
    plan = plan_blocks(method, q, k, layout, sparsity, options, q.shape[3] ** -0.5, block_size)

    def published(order: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return (order[0, 0] if order.shape[:2] == (1, 1) else order.expand(x.shape[:3])).clone()

    mask = plan.block_mask.expand(*q.shape[:2], -1, -1).contiguous()
    query_order, key_order = plan.orders(q, k)
    return mask, published(query_order, q), published(key_order, k)
