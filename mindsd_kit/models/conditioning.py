"""Which frames of a video the user supplied. A reader returns a flag for each frame, or None if it cannot tell."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from mindsd_kit.models.grids import Inputs

_WAN_MASK_CHANNELS = 4  # one for each frame that a latent frame holds
_VACE_MASK_CHANNELS = 64  # one for each pixel of a latent cell
_KEPT_FRAMES = "kept_frames"
_SKYREELS_MOST_NOISE = 100  # Its makers advise at most 60 for conditioning frames.


def none(config: Any, inputs: Inputs) -> torch.Tensor:
    """For a model whose conditioning frames lie outside the grid, where they stay exact as text does."""
    return torch.zeros(0, dtype=torch.bool, device="cpu")


def wan(config: Any, inputs: Inputs) -> torch.Tensor | None:
    """Image-to-video appends a mask and the encoded images to the channels."""
    x, channels = inputs["hidden_states"], config.out_channels
    if not channels or x.shape[1] != 2 * channels + _WAN_MASK_CHANNELS:
        return None
    return _whole_frames(x[:, channels : channels + _WAN_MASK_CHANNELS] == 1)


def vace(config: Any, inputs: Inputs) -> torch.Tensor:
    """Reference images and kept frames. The model's mask is resampled in time, and misses a lone one at an end."""
    kept = _whole_frames((inputs["control_hidden_states"][:, -_VACE_MASK_CHANNELS:] <= 0.5).all(dim=1, keepdim=True))
    from_pipeline = inputs.get(_KEPT_FRAMES)
    return kept if from_pipeline is None or len(from_pipeline) != len(kept) else kept.cpu() | from_pipeline


def pipeline_methods(base: Any, extra_inputs: Callable[[], dict[str, torch.Tensor]]) -> dict[str, Any]:
    """Overrides for a patched pipeline's class, which put in `extra_inputs()` what its model is never told."""
    if not any(cls.__name__ == "WanVACEPipeline" for cls in base.__mro__):
        return {}

    def prepare_masks(self: Any, mask: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        latent_mask = base.prepare_masks(self, mask, *args, **kwargs)
        kept, frames = torch.zeros(latent_mask.shape[2], dtype=torch.bool, device="cpu"), mask.shape[2]
        # Counted from the end, since references come first. The first latent frame holds one frame.
        from_end = (frames - 1 - _whole_frames(mask[:, :1] <= 0.5).cpu().nonzero()) // self.vae_scale_factor_temporal
        kept[-1 - from_end] = True
        extra_inputs()[_KEPT_FRAMES] = kept
        return latent_mask

    return {"prepare_masks": prepare_masks}


def skyreels(config: Any, inputs: Inputs) -> torch.Tensor | None:
    """Diffusion forcing has a timestep for each frame, and may run early frames ahead of the others."""
    timestep = inputs["timestep"]
    if timestep.ndim < 2:
        return wan(config, inputs)
    return ((timestep < timestep.amax(dim=1, keepdim=True)) & (timestep <= _SKYREELS_MOST_NOISE)).any(dim=0)


def hunyuan_15(config: Any, inputs: Inputs) -> torch.Tensor | None:
    x = inputs["hidden_states"]
    return _whole_frames(x[:, -1:] == 1) if x.shape[1] == 2 * (config.out_channels or 0) + 1 else None


def kandinsky(config: Any, inputs: Inputs) -> torch.Tensor | None:
    return _whole_frames(inputs["hidden_states"][:, None, ..., -1] == 1) if config.visual_cond else None


def cosmos(config: Any, inputs: Inputs) -> torch.Tensor:
    mask = inputs.get("condition_mask")
    return none(config, inputs) if mask is None else _whole_frames(mask == 1)


def _whole_frames(marked: torch.Tensor) -> torch.Tensor:
    """From `[B, C, T, H, W]`: the frames that some channel of some sample marks all over."""
    return marked.flatten(3).all(dim=3).flatten(0, 1).any(dim=0)


def less_noisy_frames(timestep: torch.Tensor, frames: int) -> torch.Tensor:
    """From a timestep for each token of a grid, `[B, S]`."""
    lower = timestep < timestep.amax(dim=1, keepdim=True)
    return lower.unflatten(1, (frames, -1)).all(dim=2).any(dim=0)


def takes_first_frame(pipeline: Any, model_config: Any) -> bool:
    """A pipeline says so by taking an image. Otherwise, the model says so by the channels that it has for one."""
    names = _argument_names(pipeline.__class__)
    if "prompt" in names:
        return "image" in names
    inputs, outputs = (getattr(model_config, name, None) for name in ("in_channels", "out_channels"))
    return bool(getattr(model_config, "image_condition_type", None) or (inputs and outputs and inputs >= 2 * outputs))


@functools.lru_cache(maxsize=32)
def _argument_names(pipeline_class: type) -> set[str]:
    # A subclass may pass everything on as **kwargs, and a modular pipeline names no argument at all.
    calls = [vars(cls)["__call__"] for cls in pipeline_class.__mro__ if "__call__" in vars(cls)]
    return {name for call in calls for name in inspect.signature(call).parameters}
