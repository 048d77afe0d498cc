"""Matrices as 8-bit codes with a scale for each row."""

import functools
from typing import NamedTuple

import torch

from mindsd_kit.kernels.ordering import constant

CODE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_LARGEST_CODE = {torch.float8_e4m3fn: 448, torch.int8: 127}
_LEAST_PEAK = 1e-30  # so that a row of zeros, as padded text makes, is not divided by zero


class Rounded(NamedTuple):
    """The matrix `codes * scale`, rotated back if `rotation` is set.

    Attributes:
        codes: [rows, columns]. FP8 is held as its bits in int8, which every device can store and no cast changes.
        scale: float32 [rows, 1].
        code_type: what the codes' bits mean.
        rotation: the number of columns that were rotated together before rounding, or 0.
    """

    codes: torch.Tensor
    scale: torch.Tensor
    code_type: torch.dtype
    rotation: int = 0

    def widened(self, dtype: torch.dtype) -> torch.Tensor:
        """Every float type holds the codes exactly, so this rounds once."""
        if self.rotation:
            return rotate(self._replace(rotation=0).widened(torch.float32), self.rotation).to(dtype)
        if self.code_type == torch.int8 or (self.codes.is_cuda and not torch.compiler.is_compiling()):
            return self.codes.view(self.code_type).to(dtype).mul_(self.scale)
        # Ascend has no FP8 type, nor has Triton on Ampere. Shifted into place, the bits are those of a float16.
        if self.code_type == torch.float8_e5m2:
            return self.codes.to(torch.int16).mul_(256).view(torch.float16).to(dtype).mul_(self.scale)
        bits = self.codes.to(torch.int16).mul_(128).bitwise_and_(~0x4000)  # e4m3's exponent has a bit less
        return bits.view(torch.float16).to(dtype).mul_(self.scale * 256)


def round_rows(x: torch.Tensor, code_type: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes of that type, and their scales. Each row's largest value gets the largest code."""
    peak = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)
    scale = peak.float().clamp_min(_LEAST_PEAK) / _LARGEST_CODE[code_type]
    scaled = x / scale
    return (scaled.round_() if code_type == torch.int8 else scaled).to(code_type), scale


def round_weight(weight: torch.Tensor, code_type: torch.dtype) -> Rounded:
    if weight.is_meta:
        scale = torch.empty(len(weight), 1, dtype=torch.float32, device="meta")
        return Rounded(torch.empty(weight.shape, dtype=torch.int8, device="meta"), scale, code_type)
    codes, scale = round_rows(weight.detach().contiguous(), code_type)
    return Rounded(codes.view(torch.int8), scale, code_type)


def rounding_error(rows: torch.Tensor, code_type: torch.dtype) -> float:
    """Relative to a typical column. Relative to the whole, a few huge columns would hide what they cost the others."""
    rows = rows.detach().cpu().float()
    error = round_weight(rows, code_type).widened(torch.float32).sub_(rows).square_().mean()
    columns = rows.square().mean(dim=0)
    return float((error / columns[columns > 0].median()).sqrt().nan_to_num())


def rotate(x: torch.Tensor, group: int) -> torch.Tensor:
    """ComfyUI's ConvRot, which spreads large values over each group of columns. It is its own inverse."""
    matrix = (_rotation if torch.compiler.is_compiling() else _cached_rotation)(group, x.device, x.dtype)
    return (x.reshape(-1, group) @ matrix).view(x.shape)


def _rotation(group: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    smallest = 0.5 - torch.eye(4, device=device, dtype=torch.float32).flip(1)
    return functools.reduce(torch.kron, [smallest] * (group.bit_length() // 2)).to(dtype)


_cached_rotation = constant(_rotation)
