"""Gives a pipeline's components their dtypes and their device."""

from typing import Any

import diffusers
import torch

from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.loading import models
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.loading.pipelines import is_modular
from mindsd_kit.loading.recipe import Recipe
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.patching import upstream


def dtypes_for(
    checkpoint: Checkpoint, recipe: Recipe, spec: ModelSpec, device: torch.device, dtype: torch.dtype
) -> dict[str, torch.dtype]:
    """By component, and "default" for the rest."""
    is_free = spec.dtype.lower() == "auto" and device.type != "cpu"
    wanted = {name: getattr(torch, kind) for name, kind in recipe.dtypes.items() if is_free or kind == "float32"}
    if checkpoint.classes.get("vae") == "AutoencoderKLWan":  # It loses visible quality in half precision.
        wanted["vae"] = torch.float32
    return {"default": dtype, **wanted}


def cast(pipeline: Any, dtypes: dict[str, torch.dtype], spec: ModelSpec) -> torch.dtype:
    """A pipeline that is built already keeps its types, unless --dtype names one. Returns the denoiser's."""
    parts = _models(pipeline)
    if spec.dtype.lower() == "auto":
        denoisers = (part for name, part in parts.items() if name.startswith(("transformer", "unet")))
        return getattr(next(denoisers, None), "dtype", dtypes["default"])
    for name, part in parts.items():
        if name not in dtypes and getattr(part, "dtype", None) != dtypes["default"]:
            models.cast(part, dtypes["default"])
    return dtypes["default"]


def place(pipeline: Any, device: torch.device, spec: ModelSpec) -> torch.device:
    """Returns the device that the pipeline runs on."""
    present = upstream.device_of(pipeline)
    try:
        with out_of_memory_explained(f"{device} cannot take the pipeline, so try --offload or --quantize"):
            if spec.offload and is_modular(pipeline):
                manager = diffusers.ComponentsManager()
                for name, part in _models(pipeline).items():
                    manager.add(name, part)
                manager.enable_auto_cpu_offload(device=device)
            elif spec.offload:
                pipeline.enable_model_cpu_offload(device=device)
            elif present.type != "cpu" and spec.device.lower() == "auto":
                return present  # The user's function has placed or offloaded it.
            elif present != device:
                pipeline.to(device)
    except MindsdError:
        raise
    except (ValueError, RuntimeError) as error:
        raise ArgumentError(f"--device {device} cannot take the pipeline ({error}); try --offload") from None
    return device


def _models(pipeline: Any) -> dict[str, torch.nn.Module]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
