"""Convolutions and attention that leave out the arithmetic on padding, on repeated values and on masked frames."""

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import constant

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def convolve(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, padding: tuple[int, int] = (0, 0)
) -> torch.Tensor:
    """In 2D or 3D, with zeros around the rows and columns. A lone frame takes the faster 2D kernels."""
    if x.ndim == 4:
        return F.conv2d(x, weight, bias, 1, padding)
    if x.shape[2] == 1:
        return F.conv2d(x[:, :, 0], weight[:, :, 0], bias, 1, padding).unsqueeze(2)
    return F.conv3d(x, weight, bias, 1, (0, *padding))


def convolve_still(x: torch.Tensor, conv: torch.nn.Conv3d, mode: str) -> torch.Tensor:
    """For a lone frame that would be padded with copies of itself: all taps along time see the same values."""
    rows, columns = (size // 2 for size in conv.kernel_size[1:])
    weight = conv.weight.sum(2, keepdim=True)
    if mode == "zeros":
        return convolve(x, weight, conv.bias, (rows, columns))
    return convolve(F.pad(x, (columns, columns, rows, rows, 0, 0), mode), weight, conv.bias)


def convolve_doubled(
    padded: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, doubled: Sequence[bool]
) -> torch.Tensor:
    """A convolution of three taps over an input whose values are each repeated, without repeating them.

    Two of an output's three taps see the same value, so their weights are added. Which two depends on whether the
    output's position is even or odd, so each such phase has a convolution of two taps over the small input.

    Args:
        padded: not yet repeated. A doubled axis has one value of padding on each side; time has it only in front,
            and its first frame is not repeated.
        doubled: for each axis after the channels.
    """
    out = None
    for phases in itertools.product(*((0, 1) if flag else (None,) for flag in doubled)):
        part = convolve(padded, _kernel_of_phase(weight, phases), bias)
        if out is None:
            sizes = [2 * size - 2 if flag else size for size, flag in zip(part.shape[2:], doubled, strict=True)]
            sizes[0] += len(doubled) == 3 and doubled[0]
            like = {"dtype": part.dtype, "device": part.device, "memory_format": _layout(weight)}
            out = torch.empty((*part.shape[:2], *sizes), **like)  # type: ignore[call-overload]
        target = out[(..., *(slice(None) if phase is None else slice(phase, None, 2) for phase in phases))]
        for axis, phase in enumerate(phases, 2):
            part = part.narrow(axis, phase or 0, target.shape[axis])
        target.copy_(part)
    assert out is not None
    return out


def _kernel_of_phase(weight: torch.Tensor, phases: tuple[int | None, ...]) -> torch.Tensor:
    taps = [size if phase is None else 2 for size, phase in zip(weight.shape[2:], phases, strict=True)]
    kernel = weight.flatten(2) @ _sums_of_taps(weight.shape[2:], phases, weight.device, weight.dtype)
    return kernel.unflatten(2, taps).contiguous(memory_format=_layout(weight))


@constant
def _sums_of_taps(
    taps: torch.Size, phases: tuple[int | None, ...], device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    """The matrix that adds a flattened kernel's taps up to those of a phase."""
    axes = [
        torch.eye(size, device="cpu") if phase is None else torch.eye(2, device="cpu")[[0, 1 - phase, 1]]
        for size, phase in zip(taps, phases, strict=True)
    ]
    return functools.reduce(torch.kron, axes).to(device, dtype)


def _layout(weight: torch.Tensor) -> torch.memory_format:
    return CHANNELS_LAST[weight.ndim] if weight.stride(1) == 1 else torch.contiguous_format


def attend_to_the_past(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, frames: int) -> torch.Tensor:
    """One head over [batch, tokens, channels], where a frame sees itself and the frames before it.

    diffusers spells that out as a mask of tokens × tokens, which takes 10 to 25 GB at 720p.
    """
    size = q.shape[1] // frames
    q, k, v = (x.contiguous().unsqueeze(1) for x in (q, k, v))
    ends = range(size, frames * size + 1, size)
    parts = [F.scaled_dot_product_attention(q[:, :, end - size : end], k[:, :, :end], v[:, :, :end]) for end in ends]
    return torch.cat(parts, dim=2).squeeze(1)
