"""Splits a decoder over ranks by rows, so that the result equals one device's.

Only three things look beyond a rank's rows: convolutions, group norms and attention. A function mode completes each
of them, so this knows nothing of any decoder's structure.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mindsd_kit.parallel.groups import Group
from mindsd_kit.vae.working_copy import replace_forward

Tensor = torch.Tensor
_FEWEST_ROWS = 2  # of latents on a rank, which reflecting padding needs


class DecodeRanks:
    """All ranks of some groups that lie across each other, such as the sequence group and the guidance pair."""

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._groups = groups
        self.rank, self.size = 0, 1
        for group in groups:
            self.rank, self.size = group.rank * self.size + self.rank, group.size * self.size

    def gather(self, x: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = [x]
        for group in self._groups:
            stacked = torch.stack(list(parts)) if len(parts) > 1 else x[None]
            parts = [part for each in group.gather(stacked) for part in each]
        return parts

    def least(self, number: float) -> float:
        for group in self._groups:
            number = min(group.gather_objects(number))
        return number

    def can_split(self, rows: int) -> bool:
        return self.size > 1 and rows >= _FEWEST_ROWS * self.size


class SplitDecoder(torch.nn.Module):
    """Takes whole latents and returns whole frames. What the decoder caches between chunks stays split."""

    def __init__(self, decoder: torch.nn.Module, ranks: DecodeRanks) -> None:
        super().__init__()
        self.decoder, self._ranks = decoder, ranks
        for module in decoder.modules():
            # It cuts large inputs into parts, and ranks with more rows might make more of them.
            if type(module).__name__ == "CogVideoXSafeConv3d":
                replace_forward(module, torch.nn.Conv3d.forward)

    def forward(self, z: Tensor, *args: Any, **kwargs: Any) -> Any:
        parts = z.tensor_split(self._ranks.size, dim=-2)
        mode = _AcrossRanks(self._ranks, [part.shape[-2] for part in parts])
        with mode:
            out = self.decoder(parts[self._ranks.rank].contiguous(), *args, **kwargs)
        return (mode.join(out[0]), *out[1:]) if isinstance(out, tuple) else mode.join(out)


class _AcrossRanks(TorchFunctionMode):
    def __init__(self, ranks: DecodeRanks, shares: Sequence[int]) -> None:
        super().__init__()
        self._ranks, self._shares, self._own = ranks, shares, shares[ranks.rank]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.pad:
            return self._pad(*args, **kwargs)
        if func is F.conv2d or func is F.conv3d:
            return self._convolve(func, *args, **kwargs)
        if func is F.group_norm:
            return self._group_norm(*args, **kwargs)
        if func is F.scaled_dot_product_attention:  # No decoder has a mask here, so the keys' order is free.
            return func(args[0], self.join(args[1]), self.join(args[2]), *args[3:], **kwargs)
        return func(*args, **kwargs)

    def join(self, x: Tensor) -> Tensor:
        """All ranks' parts, along the axis before the last: rows, or tokens."""
        unit = x.shape[-2] // self._own
        parts = self._ranks.gather(F.pad(x, (0, 0, 0, unit * (max(self._shares) - self._own))))
        return torch.cat([part[..., : unit * share, :] for part, share in zip(parts, self._shares, strict=True)], -2)

    def _pad(self, x: Tensor, pad: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
        """Where a neighbour has the next row, that replaces the padding."""
        padded, rank = F.pad(x, pad, *args, **kwargs), self._ranks.rank
        if tuple(pad[2:4]) == (1, 1):
            borders = self._ranks.gather(torch.stack([padded[..., 1, :], padded[..., -2, :]]))
            if rank > 0:
                padded[..., 0, :] = borders[rank - 1][1]
            if rank + 1 < len(borders):
                padded[..., -1, :] = borders[rank + 1][0]
        return padded

    def _convolve(
        self, conv: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *more: Any
    ) -> Tensor:
        if padding[-2]:
            x, padding = self._pad(x, (0, 0, 1, 1)), (*padding[:-2], 0, padding[-1])
        return conv(x, weight, bias, stride, padding, *more)

    def _group_norm(self, x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        by_row = torch.stack([x.sum(-1, dtype=wide), torch.linalg.vector_norm(x, dim=-1, dtype=wide).square()])
        sums = torch.stack(list(self._ranks.gather(by_row.reshape(2, len(x), num_groups, -1).sum(-1)))).sum(0)
        count = math.prod(x.shape[1:]) // num_groups // self._own * sum(self._shares)
        mean, square = (sums / count).repeat_interleave(x.shape[1] // num_groups, dim=-1)
        gain = weight * ((square - mean.square()).clamp_min(0) + eps).rsqrt()
        spread = (..., *itertools.repeat(None, x.ndim - 2))
        return torch.addcmul((bias - mean * gain)[spread], x, gain[spread], out=torch.empty_like(x))
