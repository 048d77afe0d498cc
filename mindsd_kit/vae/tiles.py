"""Decoding in the largest tiles that fit."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch


class LatentTiles(NamedTuple):
    """The slices of the latents that are decoded apart: each sample's, at each row, at each column."""

    samples: list[slice]
    rows: list[slice]
    columns: list[slice]

    @property
    def number(self) -> int:
        return math.prod(map(len, self))

    @property
    def tile(self) -> tuple[int, ...]:
        """The samples, rows and columns of one tile."""
        return tuple(axis[0].stop - axis[0].start for axis in self)


def whole(z: torch.Tensor) -> LatentTiles:
    return LatentTiles._make([slice(0, size)] for size in (len(z), *z.shape[-2:]))


def choose(samples: int, rows: int, columns: int, overlap: int, share: float, fewest_rows: int = 1) -> LatentTiles:
    """The least decoding, in tiles that hold at most this share of the latents. If none fit, the smallest tiles."""
    tilings = map(
        LatentTiles._make,
        itertools.product(
            [[slice(0, samples)], [slice(index, index + 1) for index in range(samples)]],
            _cuts(rows, overlap, max(2 * overlap, fewest_rows)),
            _cuts(columns, overlap, 2 * overlap),
        ),
    )
    most = share * samples * rows * columns

    def cost(tiling: LatentTiles) -> tuple[float, ...]:
        size = math.prod(tiling.tile)
        return max(size - most, 0), size * tiling.number, tiling.number

    return min(tilings, key=cost)


def _cuts(size: int, overlap: int, shortest: int) -> Iterator[list[slice]]:
    """Into 1, 2, 3, … parts of one length, which overlap by at least `overlap`."""
    yield [slice(0, size)]
    for count in itertools.count(2):
        if (length := math.ceil((size - overlap) / count) + overlap) <= shortest:
            return
        starts = [index * (size - length) // (count - 1) for index in range(count)]
        yield [slice(start, start + length) for start in starts]


def decode(
    run: Callable[[torch.Tensor, slice], Iterator[torch.Tensor]], z: torch.Tensor, tiling: LatentTiles
) -> Iterator[torch.Tensor]:
    """`run(latents, samples)` yields one tile's chunks. Tiles fade into each other across their overlap."""
    if tiling.number == 1:
        yield from run(z, tiling.samples[0])
        return
    canvases: list[torch.Tensor] = []
    for samples, rows, columns in itertools.product(*tiling):
        for index, chunk in enumerate(run(z[samples, ..., rows, columns], samples)):
            scale = chunk.shape[-1] // tiling.tile[2]
            if index == len(canvases):
                shape = (len(z), *chunk.shape[1:-2], z.shape[-2] * scale, z.shape[-1] * scale)
                canvases.append(chunk.new_zeros(shape, dtype=z.dtype))
            if index == 0:
                down, across = (
                    _fade(*axis, scale).to(z.device) for axis in zip((rows, columns), tiling[1:], strict=True)
                )
                weights = down[:, None] * across
            canvases[index][samples, ..., _scaled(rows, scale), _scaled(columns, scale)].addcmul_(chunk, weights)
    while canvases:
        yield canvases.pop(0)


def _scaled(part: slice, scale: int) -> slice:
    return slice(part.start * scale, part.stop * scale)


def _fade(part: slice, parts: list[slice], scale: int) -> torch.Tensor:
    """A tile's weight along one axis. It falls towards the tile's ends, and all tiles' weights add up to one."""
    rising = torch.arange((part.stop - part.start) * scale, device="cpu") + 0.5
    tent = torch.minimum(rising, rising.flip(0))
    total = tent.new_zeros(parts[-1].stop * scale)
    for each in parts:
        total[_scaled(each, scale)] += tent
    return tent / total[_scaled(part, scale)]
