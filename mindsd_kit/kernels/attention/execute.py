"""`torch.ops.mindsd_kit.block_sparse_attention`: executes a block plan on a back end."""

import math
from typing import Any

import torch

from mindsd_kit import arguments
from mindsd_kit.errors import ArgumentError, ArgumentTypeError
from mindsd_kit.kernels.attention import reference
from mindsd_kit.kernels.attention.kernels import ATTENTION, why_no_kernel
from mindsd_kit.kernels.dispatch import announce_fallback
from mindsd_kit.plan import BlockPlan

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def execute(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, scale: float, backend: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and log-sum-exp of BNSD tensors."""
    tensors = (plan.block_mask, plan.query_order, plan.key_order, plan.key_lengths)
    settings = (*plan.block_size, plan.summary_size, scale, backend, plan.precision)
    return _attention(q, k, v, *tensors, *settings, plan.summary_gain, plan.launch)


def check_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Raise unless three BNSD tensors make an attention call."""
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ArgumentTypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; "
            "give all three one of float32, float16, bfloat16 and float64"
        )
    if not q.device == k.device == v.device:
        raise ArgumentError(f"q, k and v are on {q.device}, {k.device} and {v.device}; move them to one device")
    if not q.ndim == k.ndim == v.ndim == 4:
        problem = "each needs four axes"
    elif k.shape[:3] != v.shape[:3]:
        problem = "k and v need the same batch size, heads and tokens"
    elif q.shape[0] != k.shape[0]:
        problem = "q and k need the same batch size"
    elif q.shape[3] != k.shape[3] or q.shape[3] == 0 or v.shape[3] == 0:
        problem = "q and k need the same head size, and no head size may be 0"
    elif k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        problem = "the heads of q must be a multiple of those of k; check `layout`"
    else:
        return
    raise ArgumentError(f"in BNSD order, q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}: {problem}")


def empty_output(q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """An output stored as the queries are, so that models merge its heads without a copy."""
    batch, heads, tokens, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_empty(batch, tokens, heads, v.shape[3]).transpose(1, 2)
    return q.new_empty(batch, heads, tokens, v.shape[3])


def _empty_results(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return empty_output(q, v), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("mindsd_kit::block_sparse_attention", mutates_args=())
def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_mask: torch.Tensor,
    query_order: torch.Tensor | None,
    key_order: torch.Tensor | None,
    key_lengths: torch.Tensor | None,
    q_block: int,
    k_block: int,
    summary_size: int,
    scale: float,
    backend: str,
    precision: str = "full",
    summary_gain: torch.Tensor | None = None,
    launch: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    # Checked here too, because the operator can be called directly and kernels trust these shapes.
    check_qkv(q, k, v)
    arguments.check_choice("precision", precision, ("full", "8bit"))
    indices = (query_order, key_order, key_lengths)
    plan = BlockPlan(block_mask, (q_block, k_block), *indices, summary_size, precision, launch, summary_gain)
    plan.check_fits(q, k)
    out, lse = _empty_results(q, k, v)
    if q.numel() == 0 or k.numel() == 0:
        ATTENTION.choose(q, k, v, plan, backend=backend)  # A named back end refuses what it always refuses.
        return out.zero_(), lse.fill_(-math.inf)
    if backend == "auto" and (reason := why_no_kernel(q.device)):
        announce_fallback(reason)
    ATTENTION(q, k, v, plan, scale, out, lse, backend=backend)
    return out, lse


@torch.library.custom_op("mindsd_kit::block_sparse_attention_backward", mutates_args=())
def _gradients(
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_mask: torch.Tensor,
    query_order: torch.Tensor | None,
    key_order: torch.Tensor | None,
    key_lengths: torch.Tensor | None,
    summary_gain: torch.Tensor | None,
    q_block: int,
    k_block: int,
    summary_size: int,
    scale: float,
) -> list[torch.Tensor]:
    """Always those of full precision: rounding has no useful gradient."""
    if q.numel() == 0 or k.numel() == 0:
        return [x.new_zeros(x.shape) for x in (q, k, v)]
    indices = (query_order, key_order, key_lengths)
    plan = BlockPlan(block_mask, (q_block, k_block), *indices, summary_size, summary_gain=summary_gain)
    (out, lse), pull_back, *_ = torch.func.vjp(lambda q, k, v: reference.compute(q, k, v, plan, scale), q, k, v)
    return [grad.contiguous() for grad in pull_back((grad_out.to(out.dtype), grad_lse.to(lse.dtype)))]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:7], inputs[13])
    ctx.settings = inputs[7:11]


def _backward(ctx: Any, grad_out: torch.Tensor, grad_lse: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_gradients(grad_out, grad_lse, *ctx.saved_tensors, *ctx.settings), *[None] * (len(ctx.needs_input_grad) - 3)


_attention.register_fake(_empty_results)
_gradients.register_fake(lambda grad_out, grad_lse, q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])
_attention.register_autograd(_backward, setup_context=_save_inputs)
