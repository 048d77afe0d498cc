"""Dense attention. With at most a padding mask it is also a block plan of one block, for the attention kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit.errors import ArgumentError
from mindsd_kit.kernels.attention import cpu
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.attention.kernels import choose_attention
from mindsd_kit.kernels.dense import DENSE, reference, sdpa_path
from mindsd_kit.kernels.dense.timing import EIGHT_BIT_GAIN, NEAR_TIE, kernel_timing, whole_plan
from mindsd_kit.kernels.dispatch import KernelFault, announce_fallback, preferred_backend
from mindsd_kit.kernels.profile.records import CallClass, DensePath

_MIN_TIMED_TOKENS = 4096  # A shorter dense call is too quick to be worth timing.


class Takeover(NamedTuple):
    """How our kernel runs a dense call."""

    precision: str
    launch: int = 0
    share: float = 1  # of the time that the user's dense path would take, where that has been measured


def choose_takeover(
    precision: str,
    backend: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    is_padded: bool,
    dense: DensePath | None = None,
) -> Takeover | None:
    """For a call with at most a padding mask. None leaves it to the user's dense path.

    Ours may gain in 8 bits, and on a GPU if there is a mask, since SDPA's fast kernels take none.
    """
    shorter = q if q.shape[2] < k.shape[2] else k
    # With gradients, SDPA has a fused backward pass.
    needs_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    may_time = not torch.compiler.is_compiling() and not needs_gradient and shorter.shape[2] >= _MIN_TIMED_TOKENS

    def timed(precision: str) -> Takeover | None:
        if not may_time or v.shape[3] != q.shape[3]:
            return None
        timing = kernel_timing(CallClass.of(backend, shorter, is_padded, dense or sdpa_path(q.device)), precision)
        return None if timing is None else Takeover(precision, timing.launch, timing.whole)

    if precision == "8bit":
        return timed("8bit") or Takeover("8bit")
    best = None
    if backend == "triton":
        best = timed("full") or Takeover("full")
    elif is_padded and preferred_backend(backend, q.device) == "triton" and (full := timed("full")):
        best = full if full.share <= NEAR_TIE else None
    eight = timed("8bit") if precision == "auto" and q.element_size() == 2 else None
    return eight if eight and eight.share <= EIGHT_BIT_GAIN * (best.share if best else 1) else best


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
    takeover: Takeover | None = None,
    on_fallback: Callable[[str], None] = announce_fallback,
) -> torch.Tensor:
    """Attention on checked BNSD tensors. `allowed` and `bias` have four axes. The caller may have chosen a takeover."""
    only_padding = (allowed is None or allowed.shape[1:] == (1, 1, k.shape[2])) and bias is None and not causal
    if precision == "8bit" and not only_padding:
        raise ArgumentError(
            "precision='8bit' takes no bias, no causal=True, and no mask but a boolean one of keys, "
            "[B or 1, 1, 1, Sk]; use precision='full' or 'auto' for this call"
        )
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(*q.shape[:3], v.shape[3])
    if only_padding and takeover is None:
        takeover = choose_takeover(precision, backend, q, k, v, allowed is not None)
    settled, launch, _ = takeover or Takeover("full")
    # A named back end raises here for inputs that it never takes.
    is_checked = backend in ("cpu", "triton") or (settled == "8bit" and not torch.compiler.is_compiling())
    if is_checked and (fallback := choose_attention(backend, q, k, v, settled).fallback):
        on_fallback(fallback)
    if takeover or (only_padding and backend in ("auto", "cpu") and _is_faster_on_this_cpu(q, k, v)):
        plan = whole_plan(q, k, allowed, settled, launch)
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


def _is_faster_on_this_cpu(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    if not cpu.beats_sdpa(q, k, v):
        return False
    timing = kernel_timing(CallClass.of("cpu", q, False, sdpa_path(q.device)), "full")
    return timing is None or timing.whole <= 1
