"""The operator `ATTENTION(q, k, v, plan, scale, out, lse)`: fills `out` and `lse` for non-empty BNSD tensors."""

import torch

from mindsd_kit.errors import BackendLimitError
from mindsd_kit.kernels import first_use
from mindsd_kit.kernels.attention import cpu, npu, reference, triton
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.dispatch import REFERENCE, Choice, Operator, announce_fallback, preferred_backend
from mindsd_kit.plan import BlockPlan

ATTENTION = Operator(
    reference.KERNEL,
    [*cpu.KERNELS, *triton.KERNELS, *npu.KERNELS],
    variant=lambda q, k, v, plan, *_: (q.shape[3], v.shape[3], plan.precision, plan.launch),
)
_ANY_MASK = torch.empty(1, 1, 1, 1, dtype=torch.bool, device="meta")


def why_no_kernel(device: torch.device) -> str | None:
    has_none = preferred_backend("auto", device) == REFERENCE
    return f"there is no sparse kernel for {device.type} devices" if has_none else None


def choose_attention(
    backend: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, precision: str = "full"
) -> Choice:
    """The kernel for these inputs, before there is a plan. A named back end that cannot take them raises."""
    if backend == "auto" and (reason := why_no_kernel(q.device)):
        return Choice(ATTENTION.reference, reason)
    return ATTENTION.choose(q, k, v, BlockPlan(_ANY_MASK, (128, 128), precision=precision), backend=backend)


def why_it_cannot_run(backend: str, device: torch.device, precision: str) -> str | None:
    """Why its kernels refuse even the most usual call on this device. None of them is compiled or run for that."""
    x = torch.empty(1, 1, 128, 128, dtype=torch.float16, device=device)
    plan = BlockPlan(_ANY_MASK, (128, 128), precision=precision)
    reasons = [kernel.refusal(x, x, x, plan) for kernel in ATTENTION.kernels_of(preferred_backend(backend, device))]
    return reasons[-1] if reasons and all(reasons) else None


def traits_for(
    backend: str, device: torch.device | None, dtype: torch.dtype | None, tokens: float, precision: str = "full"
) -> Traits:
    """That of the kernel which would run if nothing stood in its way."""
    if backend == "auto" and device is not None and why_no_kernel(device):
        device = None  # The lack of a kernel is the reason to report, and not the reference's long break-even.
    kernels = [*ATTENTION.kernels_of(preferred_backend(backend, device)), ATTENTION.reference]
    return next(filter(None, (kernel.traits and kernel.traits(device, dtype, tokens, precision) for kernel in kernels)))


def working_precision(wanted: str, backend: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    """`auto` stands for 8 bits that have been measured to pay, and needs a kernel that works. `8bit` runs or raises."""
    if wanted == "full" or torch.compiler.is_compiling():  # While tracing, no kernel can be checked.
        return wanted
    reason = choose_attention(backend, q, k, v, "8bit").fallback
    if reason and wanted == "auto":
        if reason.endswith(tuple(first_use.faults())):  # A mere limit is not worth a word.
            announce_fallback(f"in 8 bits, {reason}")
        return "full"
    if reason and q.device.type != "cpu":
        raise BackendLimitError(
            f"precision: 8bit cannot run, because {reason}. Write auto, or to see its rounding, backend: reference"
        )
    return "8bit"
