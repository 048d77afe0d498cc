"""The native CPU back end."""

import torch

from mindsd_kit.kernels import native
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.plan import BlockPlan

MIN_ADAPTIVE_TOKENS = 4096  # until `mindsd calibrate` has run; with AVX2, planning costs more than it saves at 2,048
_MIN_DENSE_TOKENS = 512
_FAST_INSTRUCTION_SETS = ("avx512", "avx2")  # those measured to be ahead of SDPA


def _traits(device: torch.device | None, dtype: torch.dtype | None, tokens: float, precision: str) -> Traits | None:
    if precision == "8bit" or dtype not in (None, *native.DTYPES) or native.why_missing():
        return None
    blocks = (64, 32) if tokens < 16_384 else (64, 64) if tokens < 65_536 else (128, 64)
    return Traits(blocks, 1024, MIN_ADAPTIVE_TOKENS, keeps_plans=False)


def _refusal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, *_: object) -> str | None:
    return native.refusal(q, v) or (None if plan.precision == "full" else "it has no 8-bit kernel")


def beats_sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether to run dense attention here, if it has at most a padding mask.

    Half types and gradients stay with torch, which can use matrix units and has a fused backward pass.
    """
    return (
        not torch.compiler.is_compiling()
        and q.dtype == torch.float32
        and min(q.shape[2], k.shape[2]) >= _MIN_DENSE_TOKENS
        and not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
        and not torch.is_autocast_enabled("cpu")
        and native.refusal(q, v) is None
        and native.instruction_set() in _FAST_INSTRUCTION_SETS
    )


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: BlockPlan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    plan = plan.with_long_orders()
    native.run(describe_call(q, k, v, plan, scale, out, lse))


def describe_call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    plan: BlockPlan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None = None,
) -> native.AttentionCall:
    return native.AttentionCall(
        batch=q.shape[0],
        heads=q.shape[1],
        kv_heads=k.shape[1],
        q_len=q.shape[2],
        kv_len=k.shape[2],
        head_size=q.shape[3],
        value_size=v.shape[3],
        q_block=plan.block_size[0],
        kv_block=plan.block_size[1],
        summary_size=plan.summary_size,
        dtype=native.DTYPES.index(q.dtype),
        scale=scale,
        q=native.view(q),
        k=native.view(k),
        v=native.view(v),
        out=native.view(out),
        lse=native.view(lse),
        block_mask=native.view(plan.block_mask),
        q_order=native.view(plan.query_order),
        kv_order=native.view(plan.key_order),
        kv_lens=native.view(plan.key_lengths),
        summary_gain=native.view(plan.summary_gain),
    )


KERNELS = [Kernel("the native kernel", "cpu", attend, _refusal, traits=_traits)]
