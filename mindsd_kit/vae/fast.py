"""`decode: fast`: chooses the dtype, the layout, the tiles and the ranks of one decode, and runs it."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from mindsd_kit.free_memory import free_bytes
from mindsd_kit.kernels.first_use import is_out_of_memory
from mindsd_kit.vae import chunks, tiles, trials
from mindsd_kit.vae.needs import Needs
from mindsd_kit.vae.rows import DecodeRanks, SplitDecoder
from mindsd_kit.vae.working_copy import working_copy

_USABLE = 0.85  # of the free memory; the allocator and the convolutions' workspaces take the rest
_MOST_BYTES_A_PIXEL = 2**14  # No known decoder needs more, so a small decode with this much is not counted.
_FEW_PIXELS = 2**22
_MOST_ELEMENTS = 0.95 * 2**31  # CUDA's replicating pad refuses larger tensors.
_WIDE_INDICES = ("cpu", "meta")


class FastDecoder:
    """What one patch knows about decoding. It holds no tensors, and no reference to the VAE.

    Attributes:
        note: how the latest decode ran, for the report.
        ranks: those that share each decode.
    """

    def __init__(self) -> None:
        self.note: str | None = None
        self.ranks = DecodeRanks()
        self._needs: dict[Hashable, Needs] = {}
        self._channels_last: dict[Hashable, bool] = {}

    @torch.no_grad()
    def decode(
        self, vae: Any, z: torch.Tensor, named: dict[str, Any], limit: float | None, may_split: bool
    ) -> Iterator[torch.Tensor]:
        """Chunks of frames in the VAE's dtype. After an overflow or a lack of memory, it starts again.

        `limit` is the most bytes that it may take. None forbids tiles.
        """
        z = z.to(next(vae.decoder.conv_out.parameters()).dtype)
        ranks = self.ranks if may_split and self.ranks.can_split(z.shape[-2]) else DecodeRanks()
        dtype, precision = self._precision(vae, z, named, ranks)
        room = ranks.least(_USABLE * min(free_bytes(z.device), limit or math.inf))
        delivered, has_run_out = 0, False
        while True:
            tiling = tiles.whole(z) if limit is None else self._tiling(vae, z, named, dtype, room, ranks)
            is_last = self._is_channels_last(vae, z, named, dtype)
            try:
                for index, chunk in enumerate(_attempt(working_copy(vae, dtype, is_last), z, named, tiling, ranks)):
                    if dtype != z.dtype and not chunk.isfinite().all():
                        dtype, precision = z.dtype, f"in {_name(z.dtype)}, because {_name(dtype)} overflowed"
                        break
                    if index == delivered:
                        delivered += 1
                        yield chunk.to(z.dtype).contiguous()
                else:
                    self.note = _describe(vae, precision, is_last, tiling, ranks)
                    return
            except RuntimeError as error:
                may_retry = limit is not None and not has_run_out and ranks.size == 1  # Other ranks would not follow.
                if not (may_retry and is_out_of_memory(error)):
                    raise
                share = math.prod(tiling.tile) / (len(z) * z.shape[-2] * z.shape[-1])
                room, has_run_out = _output_bytes(vae, z) + self._needs_of(vae, z, named, dtype).peak * share / 2, True

    def _precision(
        self, vae: Any, z: torch.Tensor, named: dict[str, Any], ranks: DecodeRanks
    ) -> tuple[torch.dtype, str]:
        tried = trials.half_precision(vae, z, named)
        if not tried:
            return z.dtype, f"in {_name(z.dtype)}"
        dtype, psnr = max(tried.items(), key=lambda item: item[1])
        # Ranks must agree, also on which type it is.
        is_agreed = ranks.least(len(tried)) == -ranks.least(-len(tried))
        if ranks.least(psnr) >= trials.LEAST_PSNR and is_agreed:
            return dtype, f"in {_name(dtype)} ({psnr:.0f} dB against float32 on the first frames)"
        return z.dtype, f"in float32, because half precision stayed under {trials.LEAST_PSNR} dB"

    def _is_channels_last(self, vae: Any, z: torch.Tensor, named: dict[str, Any], dtype: torch.dtype) -> bool:
        """It was slower on a CPU, and torch_npu has no such layout."""
        if not z.is_cuda:
            return False
        if (key := (type(vae).__name__, z.device, dtype)) not in self._channels_last:
            self._channels_last[key] = trials.is_channels_last_faster(vae, z, named, dtype)
        return self._channels_last[key]

    def _tiling(
        self, vae: Any, z: torch.Tensor, named: dict[str, Any], dtype: torch.dtype, room: float, ranks: DecodeRanks
    ) -> tiles.LatentTiles:
        share, pixels = 1.0, _pixels(vae, z)
        if room < _MOST_BYTES_A_PIXEL * pixels or pixels > _FEW_PIXELS:
            needs = self._needs_of(vae, z, named, dtype)
            share = (room - _output_bytes(vae, z)) * ranks.size / needs.peak
            if z.device.type not in _WIDE_INDICES:
                share = min(share, _MOST_ELEMENTS * ranks.size / needs.elements)
        overlap = min(max(64 // chunks.pixels_per_latent(vae), 2), 8)  # 64 pixels, as in diffusers' tiles
        return tiles.choose(len(z), z.shape[-2], z.shape[-1], overlap, share, fewest_rows=2 * ranks.size)

    def _needs_of(self, vae: Any, z: torch.Tensor, named: dict[str, Any], dtype: torch.dtype) -> Needs:
        if (key := (type(vae).__name__, z.shape, dtype)) not in self._needs:
            z = z[:, :, : chunks.frames_to_peak(vae, z.shape[2])] if z.ndim == 5 else z
            empty = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in named.items()}
            self._needs[key] = Needs(trials.run(working_copy(vae, dtype, device="meta"), z.to("meta"), empty))
        return self._needs[key]


def _attempt(
    working: Any, z: torch.Tensor, named: dict[str, Any], tiling: tiles.LatentTiles, ranks: DecodeRanks
) -> chunks.Chunks:
    if ranks.size > 1:
        working.decoder = SplitDecoder(working.decoder, ranks)
    return tiles.decode(lambda tile, samples: trials.run(working, tile, named, samples), z, tiling)


def _pixels(vae: Any, z: torch.Tensor) -> int:
    """Of the result."""
    frames = 1 + (z.shape[2] - 1) * chunks.frames_per_latent(vae) if z.ndim == 5 else 1
    return len(z) * frames * z.shape[-2] * z.shape[-1] * chunks.pixels_per_latent(vae) ** 2


def _output_bytes(vae: Any, z: torch.Tensor) -> int:
    """The chunks, and the clip that is made of them."""
    return 2 * 3 * _pixels(vae, z) * z.itemsize


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(vae: Any, precision: str, channels_last: bool, tiling: tiles.LatentTiles, ranks: DecodeRanks) -> str:
    height, width = (size * chunks.pixels_per_latent(vae) for size in tiling.tile[1:])
    count = len(tiling.rows) * len(tiling.columns)
    parts = [precision, f"in {count} tiles of {width}×{height} to fit the memory" if count > 1 else "without tiles"]
    parts += ["channels-last"] * channels_last + [f"split over {ranks.size} ranks"] * (ranks.size > 1)
    return f"the VAE decoded {', '.join(parts)}"
