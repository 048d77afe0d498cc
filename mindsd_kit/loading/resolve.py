"""`resolve`: reads a model's configs and file headers, and refuses what it can before any weight loads."""

import os
from dataclasses import dataclass
from typing import Any

import diffusers
import torch

from mindsd_kit.config import Config
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.errors import ArgumentError
from mindsd_kit.loading import checks, devices, factories, loras, placing, ranks, schedulers, transformer_files, weights
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.memory import hardware
from mindsd_kit.loading.pipelines import Parameters
from mindsd_kit.loading.recipe import Recipe
from mindsd_kit.loading.recipes import recipe_of
from mindsd_kit.loading.skeleton import build_skeleton
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.loading.transformer_files import TransformerFile


@dataclass(frozen=True)
class ResolvedSpec:
    """A spec that has passed every check that needs no weights."""

    spec: ModelSpec
    checkpoint: Checkpoint
    recipe: Recipe
    device: torch.device
    memory: int | None  # the most bytes to take on it
    dtypes: dict[str, torch.dtype]  # by component, and "default" for the rest
    loras: tuple[Lora, ...]
    transformer_files: list[TransformerFile]
    components: dict[str, Any]  # those that are ready: the tokenizers, and a scheduler that the spec changes
    skeleton: Any  # the pipeline on meta tensors, or None where it is built already or cannot be built so

    def pipeline_class(self, has_image: bool = False, has_video: bool = False) -> type:
        """The checkpoint's own, or else the one that takes this input on the same weights."""
        own = self.checkpoint.pipeline_class
        argument, other = ("video", self.recipe.with_video) if has_video else ("image", self.recipe.with_image)
        can_change = other and isinstance(self.checkpoint.pipeline, type)
        if can_change and (has_image or has_video) and not Parameters.of(own).takes(argument):
            return getattr(diffusers, str(other), own)
        return own

    def check_config(self, config: Config) -> None:
        checks.check_sharding(config, self.spec)
        checks.check_config(config, self.device, self.skeleton)


def resolve(spec: ModelSpec, config: Config | None = None, will_load: bool = True) -> ResolvedSpec:
    """With a config, this also refuses what `patch` would refuse. A mere plan needs no tokenizers or packages."""
    if spec.model is not None and spec.pipeline is not None:
        raise ArgumentError(f"--model {spec.model} and --pipeline both name a model; keep one")
    device = ranks.own_device(devices.pick_device(spec.device))
    dtype = devices.pick_dtype(spec.dtype, device)
    if spec.offload and device.type == "cpu":
        raise ArgumentError("--offload frees an accelerator's memory, but the device is the CPU; leave it out")
    memory = None if spec.memory is None else hardware.parse_bytes(spec.memory, "--memory")
    if spec.offload and memory is not None:
        raise ArgumentError(f"--offload moves whole models, whatever --memory {spec.memory} allows; keep one")
    hardware.can_plan_for(device, memory)
    checks.check_quantize(spec, device)
    chosen_loras = tuple(map(Lora.parse, spec.lora or ()))

    checkpoint = _checkpoint_of(spec, dtype)
    recipe = recipe_of(checkpoint)
    if spec.quantize is not None and not checkpoint.has_family:
        raise ArgumentError(f"--quantize {spec.quantize}: {checkpoint.label} is of no known family; leave it out")
    files = transformer_files.parse(spec.transformer or (), checkpoint)
    if spec.vae_tiling and not hasattr(checkpoint.component_class("vae"), "enable_tiling"):
        raise ArgumentError(f"--vae-tiling: {checkpoint.label} has no VAE that tiles; leave it out")
    components, skeleton = schedulers.replacement(checkpoint, spec.scheduler, spec.flow_shift), None
    if spec.model is not None:
        checks.check_experts(checkpoint)
        if will_load:
            weights.check_packages(checkpoint, recipe)
            components |= weights.load_tokenizers(checkpoint, recipe)
        if will_load or chosen_loras:
            skeleton = build_skeleton(checkpoint, recipe, components)
    if spec.scheduler is not None:
        schedulers.check_kept(skeleton, components["scheduler"], spec.scheduler)
    loras.check(chosen_loras, checkpoint, skeleton)

    if spec.dtype.lower() == "auto" and checkpoint.parts.keys() == {"unet", "scheduler"}:
        dtype = torch.float32  # Such pipelines give the UNet's output straight to NumPy, which has no bfloat16.
    dtypes = placing.dtypes_for(checkpoint, recipe, spec, device, dtype)
    resolved = ResolvedSpec(spec, checkpoint, recipe, device, memory, dtypes, chosen_loras, files, components, skeleton)
    if config is not None:
        resolved.check_config(config)
    return resolved


def _checkpoint_of(spec: ModelSpec, dtype: torch.dtype) -> Checkpoint:
    if spec.model is not None:
        return Checkpoint.read(os.path.expanduser(spec.model))
    if spec.is_demo:
        return Checkpoint.of(load_demo_pipeline(dtype))
    return Checkpoint.of(factories.build(spec.pipeline) if isinstance(spec.pipeline, str) else spec.pipeline)
