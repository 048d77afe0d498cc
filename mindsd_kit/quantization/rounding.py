"""Matrices as 8-bit codes with a scale for each row."""

from typing import NamedTuple

import torch

CODE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_LARGEST_CODE = {torch.float8_e4m3fn: 448, torch.int8: 127}
_LEAST_PEAK = 1e-30  # so that a row of zeros, as padded text makes, is not divided by zero


class Rounded(NamedTuple):
    """The matrix `codes * scale`.

    Attributes:
        codes: [rows, columns]. FP8 is held as its bits in int8, which every device can store and no cast changes.
        scale: float32 [rows, 1].
        code_type: what the codes' bits mean.
    """

    codes: torch.Tensor
    scale: torch.Tensor
    code_type: torch.dtype

    def widened(self, dtype: torch.dtype) -> torch.Tensor:
        """Every float type holds the codes exactly, so this rounds once."""
        return self.codes.view(self.code_type).to(dtype).mul_(self.scale)


def round_rows(x: torch.Tensor, code_type: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes of that type, and their scales. Each row's largest value gets the largest code."""
    peak = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)
    scale = peak.float().clamp_min(_LEAST_PEAK) / _LARGEST_CODE[code_type]
    scaled = x / scale
    return (scaled.round_() if code_type == torch.int8 else scaled).to(code_type), scale


def round_weight(weight: torch.Tensor, code_type: torch.dtype) -> Rounded:
    codes, scale = round_rows(weight.detach().contiguous(), code_type)
    return Rounded(codes.view(torch.int8), scale, code_type)
