"""Whether a video's first frame is a given picture, as in image-to-video."""

import inspect
from typing import Any

import torch


def takes_first_frame(pipeline: object | None, model_config: Any) -> bool:
    """A pipeline says so by taking an image. Otherwise, the model says so by the channels that it has for one."""
    calls = [vars(cls)["__call__"] for cls in type(pipeline).__mro__ if "__call__" in vars(cls)]
    # A subclass may pass everything on as **kwargs, and a modular pipeline names no argument at all.
    names = {name for call in calls for name in inspect.signature(call).parameters}
    if "prompt" in names:
        return "image" in names
    inputs, outputs = (getattr(model_config, name, None) for name in ("in_channels", "out_channels"))
    return bool(getattr(model_config, "image_condition_type", None) or (inputs and outputs and inputs >= 2 * outputs))


def starts_from_image(timestep: torch.Tensor | None, takes_one: bool) -> bool:
    """Where each token has its own timestep, those of a given frame are less noisy than the rest."""
    if timestep is not None and timestep.ndim == 2:
        return bool((timestep[:, 0] < timestep.amax(dim=1)).any())
    return takes_one
