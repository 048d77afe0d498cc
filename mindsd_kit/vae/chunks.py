"""The VAEs that are known, and the loop of each over its frames, without tiles."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

Chunks = Iterator[torch.Tensor]


def whole(vae: Any, z: torch.Tensor, *args: Any, **kwargs: Any) -> Chunks:
    yield type(vae).decode(vae, z, *args, **kwargs, return_dict=False)[0]


def _wan(vae: Any, z: torch.Tensor) -> Chunks:
    """Qwen-Image's VAE is Wan 2.1's under other names."""
    cache: dict[int, Any] = defaultdict(lambda: None)
    is_wan = type(vae).__name__ == "AutoencoderKLWan"
    for index, frame in enumerate(vae.post_quant_conv(z).split(1, dim=2)):
        first = {"first_chunk": index == 0} if is_wan else {}
        frames = vae.decoder(frame, feat_cache=cache, feat_idx=[0], **first)
        yield unpatchify(frames, vae.config.get("patch_size") or 1).clamp(-1, 1)


def _cogvideox(vae: Any, z: torch.Tensor) -> Chunks:
    """The first chunk also takes the frames that are left over."""
    size, frames, cache = vae.num_latent_frames_batch_size, z.shape[2], None
    for latents in z.tensor_split(list(range(size + frames % size, frames, size)), dim=2):
        if vae.post_quant_conv is not None:
            latents = vae.post_quant_conv(latents)
        decoded, cache = vae.decoder(latents, conv_cache=cache)
        yield decoded


_LOOPS: dict[str, Callable[..., Chunks]] = {
    "AutoencoderKLWan": _wan,
    "AutoencoderKLQwenImage": _wan,
    "AutoencoderKLCogVideoX": _cogvideox,
    "AutoencoderKLHunyuanVideo": whole,
    "AutoencoderKLHunyuanVideo15": whole,
    "AutoencoderKLLTXVideo": whole,
    "AutoencoderKL": whole,
}


def is_known(vae: object) -> bool:
    """A subclass of the user's may decode in any way."""
    return type(vae).__name__ in _LOOPS and type(vae).__module__.startswith("diffusers.")


def decode(vae: Any, z: torch.Tensor, *args: Any, **kwargs: Any) -> Chunks:
    return _LOOPS[type(vae).__name__](vae, z, *args, **kwargs)


def frames_to_peak(vae: Any, frames: int) -> int:
    """How many of these latent frames a decode needs to reach its peak memory."""
    return frames if _LOOPS[type(vae).__name__] is whole else min(frames, 4 + frames % 2)


def pixels_per_latent(vae: Any) -> int:
    """Along one side."""
    return getattr(vae, "spatial_compression_ratio", None) or 2 ** (len(vae.config.block_out_channels) - 1)


def frames_per_latent(vae: Any) -> int:
    """The first latent frame always makes one frame."""
    return vars(vae).get("temporal_compression_ratio", 4)
