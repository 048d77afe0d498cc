"""Reads a model's attention mask as key padding, the only kind that a sparse call takes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

_EXTRA_FEATURES = 8  # Fused kernels want a head size that is a multiple of 8.


class Padding(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    real_keys: torch.Tensor | None = None  # bool [B or 1, S]
    zero_rows: bool = False  # whether padded queries give zeros

    def zero_padded_rows(self, out: torch.Tensor) -> torch.Tensor:
        """Attention's result as the model's own mask would leave it."""
        if self.zero_rows and self.real_keys is not None:
            return torch.where(self.real_keys[:, None, :, None], out, 0)
        return out


def read_padding(
    q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None, scale: float, square: bool
) -> Padding | None:
    """None for any other mask. A `square` one is the outer product of the real tokens with themselves."""
    if mask is None:
        return Padding(q, k)
    mask, tokens = mask[(None,) * (4 - mask.ndim)], k.shape[2]  # SDPA broadcasts a mask with fewer axes.
    if mask.dtype == torch.bool and mask.shape[1:] == (1, 1, tokens):
        return Padding(q, k, mask[:, 0, 0])
    if not square or mask.shape[1:] != (1, tokens, tokens):
        return None
    diagonal = mask[:, 0].diagonal(dim1=1, dim2=2)
    if mask.dtype == torch.bool:
        return Padding(q, k, diagonal, zero_rows=True)
    # Chroma's pipeline makes it of floats, which SDPA adds to the logits. One more feature adds the same.
    feature = diagonal[:, None, :, None].float().sqrt()
    return Padding(_widened(q, feature / scale), _widened(k, feature))


def _widened(x: torch.Tensor, feature: torch.Tensor) -> torch.Tensor:
    extra = F.pad(feature.to(x.dtype), (0, _EXTRA_FEATURES - 1))
    return torch.cat([x, extra.expand(*x.shape[:3], -1)], dim=3)
