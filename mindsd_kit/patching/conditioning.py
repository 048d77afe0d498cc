"""Whether a video's first frame is a given picture, as in image-to-video."""

import inspect
from typing import Any

import torch


def takes_first_frame(pipeline: object | None, model_config: Any) -> bool:
    """A pipeline says so by taking an image. A bare model says so by the channels that it has for one."""
    if pipeline is not None and callable(pipeline):
        return "image" in inspect.signature(pipeline).parameters
    inputs, outputs = (getattr(model_config, name, None) for name in ("in_channels", "out_channels"))
    return bool(getattr(model_config, "image_condition_type", None) or (inputs and outputs and inputs >= 2 * outputs))


def starts_from_image(timestep: torch.Tensor | None, takes_one: bool) -> bool:
    """Where each token has its own timestep, those of a given frame are less noisy than the rest."""
    if timestep is not None and timestep.ndim == 2:
        return bool(timestep[:, 0].min() < timestep.max())
    return takes_one
