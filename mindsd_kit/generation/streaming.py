"""Takes a video out of its pipeline's decode a few frames at a time, in 8 bits, so that it never exists in float32."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DecoderOutput

from mindsd_kit.attributes import overridden
from mindsd_kit.generation.running import require_finite
from mindsd_kit.vae import decode_in_chunks

_FRAMES_A_COPY = 8
# Their one decode is their whole result. Others trim or join what they decode, or add sound to it.
_PIPELINES = (
    "CogVideoXImageToVideoPipeline",
    "CogVideoXPipeline",
    "CogVideoXVideoToVideoPipeline",
    "HunyuanVideo15ImageToVideoPipeline",
    "HunyuanVideo15Pipeline",
    "HunyuanVideoPipeline",
    "Kandinsky5I2VPipeline",
    "Kandinsky5T2VPipeline",
    "LTXConditionPipeline",
    "LTXImageToVideoPipeline",
    "LTXPipeline",
    "MochiPipeline",
    "SkyReelsV2ImageToVideoPipeline",
    "SkyReelsV2Pipeline",
    "WanImageToVideoPipeline",
    "WanPipeline",
    "WanVACEPipeline",
    "WanVideoToVideoPipeline",
)


def can_stream(pipeline_class: type, arguments: dict[str, Any]) -> bool:
    """A callback may decode previews, which are not the result."""
    is_stock = pipeline_class.__module__.startswith("diffusers.") and pipeline_class.__name__ in _PIPELINES
    return is_stock and arguments.get("callback_on_step_end") is None


def decoding_into(vae: Any, sink: Callable[[np.ndarray], None]) -> contextlib.AbstractContextManager[None]:
    """`sink` gets uint8 `[frames, height, width, 3]`, in order. The pipeline gets one pixel in their place."""
    own_decode = vae.decode
    is_replaced = "decode" in vars(vae) or not hasattr(type(vae), "decode")  # as by torch.compile

    def decode(latents: torch.Tensor, *args: Any, **kwargs: Any) -> DecoderOutput:
        if is_replaced:
            chunks = iter([own_decode(latents, *args, **kwargs)[0]])
        else:
            chunks = decode_in_chunks(vae, latents, *args, **kwargs)
        total = torch.zeros((), device="cpu")
        for chunk in chunks:
            for frames in chunk[0].split(_FRAMES_A_COPY, dim=1):
                sink(_in_8_bits(frames).cpu().numpy())
            total += chunk.sum(dtype=torch.float32).cpu()
            chunk = frames = None  # so that the next chunk has their memory
        # Only now, since the ranks that share a decode must all reach its end.
        require_finite(total, "the VAE's output is")
        return DecoderOutput(sample=torch.zeros(1, 3, 1, 1, 1, device="cpu"))

    return overridden(vae, "decode", decode)


def _in_8_bits(frames: torch.Tensor) -> torch.Tensor:
    """From `[3, frames, height, width]`, rounded as diffusers rounds."""
    scaled = (frames * 0.5 + 0.5).clamp_(0, 1).float().mul_(255).round_()
    return scaled.permute(1, 2, 3, 0).contiguous().to(torch.uint8)
