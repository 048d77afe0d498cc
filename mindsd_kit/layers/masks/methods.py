"""The table of methods."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mindsd_kit.config.options import OPTION_READERS, keyword_options, read_options, resolve_method
from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.layers import arguments
from mindsd_kit.layers.masks import ada_bsa, dense, rainfusion, rainfusion_v1, registered, window
from mindsd_kit.layers.masks.request import Request
from mindsd_kit.layers.tensor_layouts import heads_first
from mindsd_kit.layout import TokenLayout
from mindsd_kit.plan import BlockPlan

_PLANNERS: dict[str, Callable[[Request, Any], BlockPlan]] = {
    "rainfusion": rainfusion.plan,
    "rainfusion_v1": rainfusion_v1.plan,
    "window": window.plan,
    "ada_bsa": ada_bsa.plan,
    "dense": dense.plan,
}
_RESERVED = frozenset({"auto", "adaptive", *_PLANNERS})


def register(name: str, fn: registered.Generator) -> None:
    """Add a method, which `method=name` and configs can then use. Registering a name again replaces it.

    `fn(q, k, *, grid, block_size, sparsity, **options)` gets the grid's tokens, in BNSD and in the model's order.
    It returns a bool `[B or 1, N or 1, query blocks, key blocks]` mask. Text and protected tokens are kept on top.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_.-]{0,63}", name) or name in _RESERVED:
        raise ArgumentError(
            f"name={brief(name)} must be up to 64 lower-case letters, digits and `_.-`, starting with a letter, "
            f"and none of: {', '.join(sorted(_RESERVED))}"
        )
    OPTION_READERS[name] = keyword_options(fn)
    _PLANNERS[name] = functools.partial(registered.plan, name, fn)


def plan_blocks(
    method: str,
    q: torch.Tensor,
    k: torch.Tensor,
    layout: TokenLayout,
    sparsity: float,
    options: Mapping[str, object] | None,
    scale: float,
    block_size: Sequence[int] = (128, 128),
) -> BlockPlan:
    """Run a method on checked BNSD tensors."""
    arguments.check_choice("method", method, ["auto", *_PLANNERS])
    blocks = arguments.block_shape("block_size", block_size, q.shape[2], k.shape[2])
    request = Request(q.detach(), k.detach(), layout, arguments.share("sparsity", sparsity), blocks, scale)
    return _PLANNERS[resolve_method(method)](request, read_options(method, {} if options is None else options))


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

    def published(order: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
        if order is None:
            return torch.arange(x.shape[2], device=x.device)
        return (order[0, 0] if order.shape[:2] == (1, 1) else order.expand(x.shape[:3])).clone()

    mask = plan.block_mask.expand(*q.shape[:2], -1, -1).contiguous()
    return mask, published(plan.query_order, q), published(plan.key_order, k)
