"""How close a generated picture or clip is to a reference. Values run from 0 to 1."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from mindsd_kit.errors import ArgumentError

Pixels = np.ndarray | torch.Tensor

SSIM_WINDOW = 11
_SSIM_SIGMA = 1.5
_C1, _C2 = 0.01**2, 0.03**2
_VALUES_AT_ONCE = 1 << 22  # A whole clip in float64 would take gigabytes.


def psnr(result: Pixels, reference: Pixels) -> float:
    """In dB, from the mean squared error over all values, of any shape. Infinite if the two are equal."""
    ours, theirs = (x.flatten().split(_VALUES_AT_ONCE) for x in _pair(result, reference))
    total = sum(float((a.double() - b.double()).square().sum()) for a, b in zip(ours, theirs, strict=True))
    return 10 * math.log10(math.prod(result.shape)) - 10 * math.log10(total) if total else math.inf


def ssim(result: Pixels, reference: Pixels) -> float:
    """The SSIM of Wang et al. (2004), with its 11×11 Gaussian window, averaged over channels and frames.

    The axes are `[..., height, width, channels]`, as a pipeline returns them with `output_type="np"`.
    """
    pair = _pair(result, reference)
    if result.ndim < 3 or min(result.shape[-3:-1]) < SSIM_WINDOW:
        raise ArgumentError(
            f"SSIM needs [..., height, width, channels] with sides of {SSIM_WINDOW} or more, not {list(result.shape)}"
        )
    ours, theirs = (x.reshape(-1, *x.shape[-3:]) for x in pair)
    return sum(_frame_ssim(a, b) for a, b in zip(ours, theirs, strict=True)) / len(ours)


def _pair(result: Pixels, reference: Pixels) -> tuple[torch.Tensor, torch.Tensor]:
    if tuple(result.shape) != tuple(reference.shape) or 0 in result.shape:
        raise ArgumentError(
            f"result is {list(result.shape)} and reference is {list(reference.shape)}; give two of one non-empty shape"
        )
    return _tensor(result), _tensor(reference)


def _tensor(pixels: Pixels) -> torch.Tensor:
    if isinstance(pixels, np.ndarray):
        pixels = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
    if not pixels.is_floating_point():
        raise ArgumentError(f"the pixels are {pixels.dtype}; give floating-point values from 0 to 1")
    return pixels.detach().cpu()


def _frame_ssim(result: torch.Tensor, reference: torch.Tensor) -> float:
    a, b = result.double().movedim(-1, 0), reference.double().movedim(-1, 0)
    mean_a, mean_b, squares, product = map(_blur, (a, b, a * a + b * b, a * b))
    squared_means, product_of_means = mean_a**2 + mean_b**2, mean_a * mean_b
    luminance = (2 * product_of_means + _C1) / (squared_means + _C1)
    structure = (2 * (product - product_of_means) + _C2) / (squares - squared_means + _C2)
    return float((luminance * structure).mean())


def _blur(planes: torch.Tensor) -> torch.Tensor:
    """Gaussian means over the windows that lie wholly inside the picture."""
    offsets = torch.arange(SSIM_WINDOW, dtype=torch.float64) - SSIM_WINDOW // 2
    weights = F.softmax(-(offsets**2) / (2 * _SSIM_SIGMA**2), dim=0).tolist()
    for axis in (-2, -1):
        length = planes.shape[axis] - SSIM_WINDOW + 1
        blurred = planes.narrow(axis, 0, length) * weights[0]
        for start in range(1, SSIM_WINDOW):
            blurred.add_(planes.narrow(axis, start, length), alpha=weights[start])
        planes = blurred
    return planes
