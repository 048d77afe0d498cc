"""Small decodes that tell whether half precision is good enough, and whether channels-last is faster."""

import math
import time
from typing import Any

import torch

from mindsd_kit.vae import chunks
from mindsd_kit.vae.working_copy import working_copy

LEAST_PSNR = 45  # dB
# float16 has three more bits, and bfloat16 cannot overflow. A CPU gains by neither.
HALF_TYPES = dict.fromkeys(("cuda", "npu"), (torch.float16, torch.bfloat16))
_PSNR_PIXELS, _TIMED_PIXELS = 256, 512
_LEAST_GAIN = 1.05


def run(working: Any, z: torch.Tensor, named: dict[str, Any], samples: slice = slice(None)) -> chunks.Chunks:
    """The chunks of a working copy, in its dtype. `named` may hold a value for each sample of the whole batch."""
    dtype = next(working.decoder.parameters()).dtype
    own = {name: x[samples] if torch.is_tensor(x) and x.ndim and len(x) > 1 else x for name, x in named.items()}
    return chunks.decode(working, z.to(dtype), **own)


def half_precision(vae: Any, z: torch.Tensor, named: dict[str, Any]) -> dict[torch.dtype, float]:
    """The PSNR against float32 of each half type, up to the first that passes. Empty where there is none to try."""
    if z.dtype != torch.float32 or z.device.type not in HALF_TYPES:
        return {}
    sample = _first_frames(vae, z, _PSNR_PIXELS)
    expected, found = _decode(working_copy(vae, z.dtype), sample, named), {}
    for dtype in HALF_TYPES[z.device.type]:
        # The worst sample counts. Pixels span -1 to 1, and NaN passes through the clamp.
        error = float((_decode(working_copy(vae, dtype), sample, named) - expected).square().flatten(1).mean(1).max())
        found[dtype] = 10 * math.log10(4 / max(error, 1e-20)) if math.isfinite(error) else -math.inf
        if found[dtype] >= LEAST_PSNR:
            break
    return found


def is_channels_last_faster(vae: Any, z: torch.Tensor, named: dict[str, Any], dtype: torch.dtype) -> bool:
    sample, seconds = _first_frames(vae, z[:1], _TIMED_PIXELS), {}
    for channels_last in (False, True):
        working = working_copy(vae, dtype, channels_last)
        for _ in range(2):  # The first run chooses the kernels.
            started = time.perf_counter()
            float(_decode(working, sample, named).sum())
            seconds[channels_last] = time.perf_counter() - started
    return seconds[False] > _LEAST_GAIN * seconds[True]


def _first_frames(vae: Any, z: torch.Tensor, pixels: int) -> torch.Tensor:
    """The middle of two latent frames, and at most a quarter of their area."""
    z = z[:, :, :2] if z.ndim == 5 else z
    for axis in (-2, -1):
        size = z.shape[axis]
        length = min(size, max(min(pixels // chunks.pixels_per_latent(vae), size // 2), 2))
        z = z.narrow(axis, (size - length) // 2, length)
    return z


def _decode(working: Any, z: torch.Tensor, named: dict[str, Any]) -> torch.Tensor:
    return torch.cat(list(run(working, z, named, slice(len(z)))), dim=2).float().clamp(-1, 1)
