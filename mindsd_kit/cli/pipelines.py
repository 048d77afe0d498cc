"""Loads and calls the pipeline that `--model` names."""

import inspect
import os
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np
import torch

from mindsd_kit.demo.pipeline import DemoPipeline, load_demo_pipeline
from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.patching import ulysses
from mindsd_kit.patching.families import FAMILIES, unsupported

# The pipeline argument behind each flag.
_ARGUMENTS = {
    "prompt": "prompt",
    "image": "image",
    "steps": "num_inference_steps",
    "height": "height",
    "width": "width",
    "frames": "num_frames",
}
# These take an image but also work from text alone. Signatures do not tell: most editing pipelines default to None.
_IMAGE_OPTIONAL = (
    "FluxKontextPipeline",
    "Flux2Pipeline",
    "Flux2KleinPipeline",
    "Flux2KleinKV",
    "LTXCondition",
    "ZImageOmni",
)


@dataclass(frozen=True)
class Source:
    """A pipeline that has been identified, but whose weights are not loaded yet."""

    model: str | None  # None is the demo
    pipeline_class: Any
    index: dict[str, Any]

    @classmethod
    def find(cls, model: str | None) -> "Source":
        if model is None:
            return cls(None, DemoPipeline, {})
        model = os.path.expanduser(model)
        if not os.path.isdir(model) and (os.path.exists(model) or model.startswith((".", os.sep))):
            raise ArgumentError(f"--model {model} is not a folder; give a diffusers folder or a hub id")
        try:
            index = diffusers.DiffusionPipeline.load_config(model)
            pipeline_class = getattr(diffusers, index["_class_name"])
        except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
            raise _load_failure(model, error) from None
        classes = _classes(index)
        if not any(name in classes.values() for name in FAMILIES):
            raise unsupported(classes.get("transformer") or classes.get("unet") or index["_class_name"])
        return cls(model, pipeline_class, index)

    def call_arguments(self, **flags: object) -> dict[str, Any]:
        """The pipeline's arguments for the flags that were given. Refuses a flag that it cannot take."""
        parameters = inspect.signature(self.pipeline_class.__call__).parameters
        name = "the demo model" if self.model is None else self.pipeline_class.__name__
        for flag, value in flags.items():
            taken = _ARGUMENTS[flag] in parameters
            if value is not None and not taken:
                raise ArgumentError(f"--{flag} is not taken by {name}; leave it out, or choose another --model")
            needed = flag == "prompt" or (flag == "image" and not name.startswith(_IMAGE_OPTIONAL))
            if value is None and taken and needed and self.model is not None:
                raise ArgumentError(f"{name} needs --{flag}")
        return {_ARGUMENTS[flag]: value for flag, value in flags.items() if value is not None}

    def check_ulysses(self, degree: int) -> None:
        if self.model is not None and degree > 1:
            for component, class_name in _classes(self.index).items():
                if class_name in FAMILIES:
                    config = getattr(diffusers, class_name).load_config(self.model, subfolder=component)
                    ulysses.check_splittable(
                        class_name, FAMILIES[class_name], config.get("num_attention_heads", 0), degree
                    )
        ulysses.check_processes(degree)

    def load(self, device: torch.device, dtype: torch.dtype, offload: bool) -> Any:
        if self.model is None:
            pipeline = load_demo_pipeline(dtype)
        else:
            # Wan's VAE loses visible quality in half precision.
            wan_vae = self.index.get("vae") == ["diffusers", "AutoencoderKLWan"]
            dtypes = {"default": dtype, "vae": torch.float32} if wan_vae else dtype
            try:
                pipeline = diffusers.DiffusionPipeline.from_pretrained(self.model, dtype=dtypes)
            except Exception as error:  # Damaged files raise each library's own types.
                raise _load_failure(self.model, error) from None
        if offload:
            pipeline.enable_model_cpu_offload(device=device)
            return pipeline
        return pipeline.to(device)


def _classes(index: dict[str, Any]) -> dict[str, str]:
    return {name: entry[1] for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}


def enable_vae_tiling(pipeline: Any) -> None:
    if not hasattr(getattr(pipeline, "vae", None), "enable_tiling"):
        raise ArgumentError(f"--vae-tiling: {type(pipeline).__name__} has no VAE that tiles; leave it out")
    pipeline.vae.enable_tiling()


def _load_failure(model: str, error: Exception) -> ArgumentError:
    return ArgumentError(f"--model {model} does not load as a diffusers pipeline (a folder or a hub id): {error}")


def run(pipeline: Any, arguments: dict[str, Any], seed: int) -> np.ndarray:
    """Generate, and return `[frames, height, width, 3]`."""
    try:
        result = pipeline(**arguments, generator=torch.Generator().manual_seed(seed), output_type="np")[0][0]
    except MindsdError:
        raise
    except (torch.OutOfMemoryError, MemoryError):
        raise ArgumentError(
            "out of memory; try --vae-tiling, --offload, or a smaller --height, --width or --frames"
        ) from None
    except (ValueError, RuntimeError) as error:
        given = {name: value for name, value in arguments.items() if isinstance(value, int)}
        raise ArgumentError(f"{type(pipeline).__name__} could not run with {given}: {error}") from error
    if not np.isfinite(result).all():
        raise ArgumentError("the result is not finite, so nothing was written; try --dtype bfloat16 or float32")
    return result if result.ndim == 4 else result[None]
