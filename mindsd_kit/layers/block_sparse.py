"""Attention under a block mask of the caller's."""

from collections.abc import Sequence
from typing import Any

import torch

from mindsd_kit import arguments
from mindsd_kit.config.schema import PRECISIONS
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.attention.kernels import working_precision
from mindsd_kit.kernels.attention.traits import MIN_ACCELERATED_TOKENS
from mindsd_kit.kernels.dense import sdpa_path
from mindsd_kit.kernels.dense.timing import sparse_precision
from mindsd_kit.kernels.profile.records import CallClass
from mindsd_kit.layers.tensor_layouts import from_bnsd, heads_first
from mindsd_kit.plan import BlockPlan


def block_sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_mask: torch.Tensor,
    *,
    block_size: Sequence[int] = (128, 128),
    scale: float | None = None,
    layout: str = "BNSD",
    return_lse: bool = False,
    backend: str = "auto",
    precision: str = "full",
) -> Any:
    """Attention in which each query block sees only the key blocks that `block_mask` keeps.

    Args:
        q, k, v: in `layout`, BNSD or BSND. `k` and `v` may have fewer heads than `q`, and another length.
        block_mask: bool `[B or 1, N or 1, query blocks, key blocks]`, True where attention is allowed.
        block_size: tokens per query block and per key block. The last blocks may be short.
        scale: multiplies the logits. None means `D ** -0.5`.
        return_lse: also return the log-sum-exp, float32 `[B, N, S]`.
        backend: `auto` may fall back, with a warning. A named back end runs or raises.
        precision: `full`, `8bit`, or `auto` for 8 bits where a kernel works and gains by them. `8bit` runs or raises.

    Returns:
        The output in `layout`, or `(output, lse)`. A query with no allowed key gives zeros and −inf.
    """
    q, k, v = heads_first(q, k, v, layout)
    arguments.check_tensor("block_mask", block_mask, 4, "[B or 1, N or 1, query blocks, key blocks]")
    arguments.check_backend(backend)
    arguments.check_flag("return_lse", return_lse)
    arguments.check_choice("precision", precision, PRECISIONS)
    blocks = arguments.block_shape("block_size", block_size, q.shape[2], k.shape[2])
    if precision == "auto":  # While tracing, nothing can be timed.
        may_time = not torch.compiler.is_compiling() and q.shape[2] >= MIN_ACCELERATED_TOKENS
        precision = (
            sparse_precision("auto", CallClass.of(backend, q, False, sdpa_path(q.device))) if may_time else "full"
        )
    plan = BlockPlan(block_mask, blocks, precision=working_precision(precision, backend, q, k, v))
    plan.check_fits(q, k)
    out, lse = execute(q, k, v, plan, arguments.softmax_scale(scale, q.shape[3]), backend)
    out = from_bnsd(out, layout)
    return (out, lse) if return_lse else out
