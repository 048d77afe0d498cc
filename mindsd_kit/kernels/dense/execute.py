"""Dense attention. With at most a padding mask it is also a block plan of one block, for the attention kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from mindsd_kit.errors import ArgumentError
from mindsd_kit.kernels.ascend import dense as ascend
from mindsd_kit.kernels.attention import cpu
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.attention.kernels import choose_attention, settled_precision
from mindsd_kit.kernels.dense import reference
from mindsd_kit.kernels.dispatch import REFERENCE, Kernel, KernelFault, Operator, announce_fallback, preferred_backend
from mindsd_kit.plan import BlockPlan

# Query-key pairs of all heads. Below this, SDPA's masked kernel ends sooner than the host makes our launches.
MIN_PADDED_PAIRS = 2**27

# `DENSE(q, k, v, scale, allowed, bias, causal)`
DENSE = Operator(Kernel("SDPA", REFERENCE, reference.attend), [ascend.DENSE_KERNEL])


def takes_over(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, padded: bool, precision: str = "full", backend: str = "auto"
) -> bool:
    """Whether a call with at most a padding mask should leave SDPA for `padded_dense_attention`.

    That is so in 8 bits, and on a GPU if there is a mask: SDPA's fast kernels take none.
    """
    if _settled(precision, backend, q, k, v) == "8bit":
        return True
    if not padded or preferred_backend(backend, q.device) != "triton":
        return False
    # In float32 SDPA has no faster kernel to lose, and with gradients it has a fused backward pass.
    gains = q.element_size() == 2 and q.shape[:3].numel() * k.shape[2] >= MIN_PADDED_PAIRS
    return backend == "triton" or (gains and _kernel_serves(q, k, v, "full", backend))


def padded_dense_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, key_mask: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """Stands in for a sparse call, so the padding that `[B or 1, S]` `key_mask` marks may hold anything."""
    allowed = None if key_mask is None else key_mask[:, None, None]
    return dense_attention(q, k, v, scale, allowed=allowed, padding_is_junk=key_mask is not None, **options)


def dense_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    backend: str = "auto",
    *,
    allowed: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    causal: bool = False,
    precision: str = "full",
    padding_is_junk: bool = False,
    on_fallback: Callable[[str], None] = announce_fallback,
) -> torch.Tensor:
    """Attention on checked BNSD tensors. `allowed` and `bias` have four axes, and broadcast."""
    only_padding = (allowed is None or allowed.shape[1:] == (1, 1, k.shape[2])) and bias is None and not causal
    if precision == "8bit" and not only_padding:
        raise ArgumentError(
            "precision='8bit' takes no bias, no causal=True, and no mask but a boolean one of keys, "
            "[B or 1, 1, 1, Sk]; use precision='full' or 'auto' for this call"
        )
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(*q.shape[:3], v.shape[3])
    settled = _settled(precision, backend, q, k, v) if only_padding else "full"
    # A named back end raises here for inputs that it never takes.
    is_checked = backend in ("cpu", "triton") or (settled == "8bit" and not torch.compiler.is_compiling())
    if is_checked and (fallback := choose_attention(backend, q, k, v, settled).fallback):
        on_fallback(fallback)
    if only_padding and (
        backend == "triton"
        or takes_over(q, k, v, allowed is not None, settled, backend)
        or (backend in ("auto", "cpu") and cpu.beats_sdpa(q, k, v))
    ):
        plan = _whole_plan(q, k, allowed, settled)
        if backend != "auto" or precision == "8bit" or q.is_cpu:
            return execute(q, k, v, plan, scale, backend)[0]
        try:  # By name, so that SDPA steps in for a kernel that fails, and not plain torch.
            return execute(q, k, v, plan, scale, preferred_backend(backend, q.device))[0]
        except KernelFault as fault:
            on_fallback(fault.fallback)

    if padding_is_junk and allowed is not None:
        k, v = (torch.where(allowed.mT, x, 0) for x in (k, v))
    value_size = v.shape[3]
    if value_size < q.shape[3]:  # Fused kernels need equal head sizes, and torch's other path builds S×S.
        v = F.pad(v, (0, q.shape[3] - value_size))
    call = (q, k, v, scale, allowed, bias, causal)
    is_traced = torch.compiler.is_compiling() and backend != "npu"
    out = reference.attend(*call) if is_traced else DENSE(*call, backend=backend, on_fallback=on_fallback)
    return out if out.shape[3] == value_size else out[..., :value_size]


def _settled(precision: str, backend: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    if precision != "auto":
        return precision
    gains = settled_precision(precision, backend, q if q.shape[2] < k.shape[2] else k) == "8bit"
    return "8bit" if gains and _kernel_serves(q, k, v, "8bit", backend) else "full"


def _kernel_serves(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, precision: str, backend: str) -> bool:
    needs_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if needs_gradient or torch.compiler.is_compiling():
        return False
    return choose_attention(backend, q, k, v, precision).fallback is None


def _whole_plan(q: torch.Tensor, k: torch.Tensor, real_keys: torch.Tensor | None, precision: str) -> BlockPlan:
    everything = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=q.device)
    plan = BlockPlan(everything, (q.shape[2], k.shape[2]), precision=precision)
    if real_keys is None:
        return plan
    padding_last = real_keys[:, 0].argsort(dim=2, descending=True, stable=True)
    return replace(plan, key_order=padding_last, key_lengths=real_keys.sum(dim=(1, 2, 3)).expand(len(q)))
