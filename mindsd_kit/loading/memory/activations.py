"""The memory that a denoiser's pass and a VAE's decode take beyond their weights."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from mindsd_kit.config import Config
from mindsd_kit.loading.memory import weights
from mindsd_kit.loading.memory.inputs import Latents, inputs_for
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.meta_memory import peak_of

logger = logging.getLogger("mindsd_kit")

_LATENT_COPIES = 16  # that a scheduler, guidance and the replay cache keep, in float32
_TILED_COPIES = 5  # of the output: the overlapping tiles, their rows, the whole, and the whole clamped
_LONGEST_COUNTED = 33  # latent frames. The peak of a longer decode is extrapolated.


class PeakEstimate(NamedTuple):
    bytes: int
    is_counted: bool = True  # or else it is a rule of thumb, on the high side


def dtype_of(model: Any) -> torch.dtype:
    dtype = getattr(model, "dtype", None)
    return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32


def strides_of(vae: Any) -> tuple[int, int]:
    """Frames and pixels to a latent cell."""
    known = {**getattr(vae, "config", {}), **getattr(vae, "__dict__", {})}
    levels = len(known.get("block_out_channels") or range(4))
    temporal = known.get("temporal_compression_ratio") or known.get("scale_factor_temporal") or 4
    return int(temporal), int(known.get("spatial_compression_ratio") or 2 ** (levels - 1))


def latents_for(workload: Workload, vae: Any, dtype: torch.dtype) -> Latents:
    temporal, spatial = strides_of(vae)
    sides = (max(side // spatial, 2) for side in (workload.height, workload.width))
    frames = (workload.frames - 1) // temporal + 1
    return Latents(workload.batch, frames, next(sides), next(sides), dtype, workload.is_guided, workload.images)


def token_count(model: Any, latents: Latents) -> int:
    config = getattr(model, "config", {})
    settings = config if isinstance(config, Mapping) else {}
    # Image models that name no patch, or one of 1, get their latents packed 2×2 by the pipeline.
    patch = settings.get("patch_size", 2) if latents.frames > 1 else 2
    cells = math.prod(patch) if isinstance(patch, list | tuple) else patch**2
    return latents.batch * latents.frames * latents.height * latents.width // cells


def pass_peak(
    model: Any, latents: Latents, is_sparse: bool = False, ranks: int = 1, has_lora: bool = False
) -> PeakEstimate:
    """Of one call of a denoiser, beyond its weights and inputs. The model's own weights are not touched."""
    hidden = hidden_bytes(model, latents)
    try:
        empty = _empty_like(model, latents.dtype, num_layers=2, num_single_layers=2)
        if (inputs := inputs_for(empty, latents)) is not None:
            attention = partial(_attention_workspace, is_sparse, ranks > 1)
            # peft holds a layer's output, the adapter's, and their sum.
            peak = peak_of(lambda: empty(**inputs), attention, lambda _, __, output: 2 * output.nbytes * has_lora)
            return PeakEstimate(peak if ranks == 1 else peak // ranks + 2 * hidden)
    except Exception as error:  # Any model may read values, or be built from more than a config.
        logger.debug("the memory of %s is estimated roughly: %r", type(model).__name__, error)
    widths = 10 + 12 // latents.dtype.itemsize + 4 * has_lora  # Norms and sums run in float32.
    return PeakEstimate(widths * hidden * (1 + latents.is_guided) // ranks, is_counted=False)


def kept_between_passes(model: Any, latents: Latents, config: Config, keeps_permutations: bool) -> int:
    """By the pipeline's loop, the step cache and sparse attention."""
    channels = getattr(getattr(model, "config", None), "out_channels", None) or 16
    kept = _LATENT_COPIES * 4 * channels * token_count(model, latents) * (4 if channels < 64 else 1)
    branches = 1 + latents.is_guided
    if config.cache is not None and config.cache.method == "first_block":
        kept += (2 * branches + 2) * hidden_bytes(model, latents) // config.ulysses
    if keeps_permutations:  # of the queries and of the keys, in int32, for each head of each layer
        heads = sum(_first(block, "heads") or 0 for block in weights.blocks_by_name(model).values())
        kept += 2 * 4 * heads * token_count(model, latents) * branches // config.ulysses
    return kept


def hidden_bytes(model: Any, latents: Latents) -> int:
    """Of the hidden states between two blocks."""
    block = next(iter(weights.blocks_by_name(model).values()), model)
    width = _first(block, "inner_dim") or _first(block, "in_features") or 0
    return token_count(model, latents) * width * latents.dtype.itemsize


def tile_of(vae: Any, workload: Workload) -> tuple[Workload, int]:
    """One of diffusers' tiles, and the bytes that a tiled decode holds beside that tile's."""
    sides = (getattr(vae, f"tile_sample_min_{side}", 0) for side in ("height", "width"))
    height, width = (side or getattr(vae, "tile_sample_min_size", 256) for side in sides)
    tile = workload._replace(height=min(workload.height, height), width=min(workload.width, width))
    return tile, _TILED_COPIES * 3 * workload.pixels * dtype_of(vae).itemsize * (tile != workload)


def decode_peak(vae: Any, workload: Workload) -> PeakEstimate:
    """Of diffusers' own decode without tiles, with its output."""
    dtype = dtype_of(vae)
    latents, output = latents_for(workload, vae, dtype), 3 * workload.pixels * dtype.itemsize
    try:
        count = partial(_counted_decode, _empty_like(vae, dtype), latents)
        peak = count(min(latents.frames, _LONGEST_COUNTED))
        if latents.frames > _LONGEST_COUNTED:
            peak += (peak - count(_LONGEST_COUNTED - 16)) * (latents.frames - _LONGEST_COUNTED) // 16
        return PeakEstimate(peak)
    except Exception as error:
        logger.debug("the memory of %s is estimated roughly: %r", type(vae).__name__, error)
    at_once = workload._replace(frames=min(workload.frames, 8)).pixels
    return PeakEstimate(1024 * at_once * dtype.itemsize + 3 * output, is_counted=False)


def _counted_decode(vae: Any, latents: Latents, frames: int) -> int:
    is_video = any(isinstance(module, torch.nn.Conv3d) for module in vae.modules())
    channels = vae.config.get("z_dim") or vae.config.latent_channels
    z = latents.empty(channels, *[frames] * is_video, latents.height, latents.width)
    timestep = [latents.empty()] if vae.config.get("timestep_conditioning") else []
    return peak_of(lambda: vae.decode(z, *timestep))


def _attention_workspace(is_sparse: bool, is_split: bool, q: torch.Tensor, k: torch.Tensor, _: torch.Tensor) -> int:
    if q.shape[-2] != k.shape[-2]:
        return 0
    exchanged = 4 * q.nbytes * is_split
    # K and V packed with their pooled keys, and a priority and a list entry for each pair of blocks.
    pairs = q.shape[:-2].numel() * math.ceil(q.shape[-2] / 128) * math.ceil(k.shape[-2] / 32)
    return exchanged + (3 * k.nbytes + 8 * pairs) * is_sparse


def _empty_like(model: Any, dtype: torch.dtype, **most: int) -> Any:
    """A stock model of the same config on meta tensors. Two blocks of each kind reach the peak of any number."""
    stock: Any = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("diffusers.") and _is_own(cls))
    config = {key: value for key, value in model.config.items() if not key.startswith("_")}
    if "vace_layers" not in config:  # VACE holds the output of each of its own blocks.
        config |= {key: min(config[key], count) for key, count in most.items() if key in config}
    with torch.device("meta"):
        empty = stock.from_config(config)
    return weights.cast_empty(torch.nn.Module.to(empty, "meta").eval(), dtype)


def _is_own(cls: type) -> bool:
    """Unlike the subclasses that `patch` generates, which take their base's name."""
    return cls.__name__ != cls.__bases__[0].__name__


def _first(module: torch.nn.Module, attribute: str) -> int | None:
    return next((found for each in module.modules() if isinstance(found := getattr(each, attribute, None), int)), None)
