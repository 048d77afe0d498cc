"""The operator `DENSE(q, k, v, scale, allowed, bias, causal)`: the device's own dense attention."""

import torch

from mindsd_kit.kernels.ascend.dense import DENSE_KERNEL
from mindsd_kit.kernels.dense import reference
from mindsd_kit.kernels.dispatch import REFERENCE, Kernel, Operator
from mindsd_kit.kernels.profile.records import DensePath

DENSE = Operator(Kernel("SDPA", REFERENCE, reference.attend), [DENSE_KERNEL])


def sdpa_path(device: torch.device) -> DensePath:
    """What runs if the user has chosen nothing else. `sdpa_kernel` may have turned some of SDPA's kernels off."""
    cuda = torch.backends.cuda
    kernels = {
        "cuDNN": cuda.cudnn_sdp_enabled,
        "flash": cuda.flash_sdp_enabled,
        "efficient": cuda.mem_efficient_sdp_enabled,
    }
    off = [name for name, is_on in kernels.items() if device.type == "cuda" and not is_on()]
    name = DENSE_KERNEL.name if device.type == "npu" else "SDPA"
    return DensePath(f"{name} without {' or '.join(off)}" if off else name, _run)


def _run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, allowed: torch.Tensor | None) -> torch.Tensor:
    return DENSE(q, k, v, scale, allowed, None, False)
