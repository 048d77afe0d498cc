"""The memory plan of a resolved spec, and loading its components straight to where that puts them."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.utils import is_peft_version

from mindsd_kit import quantization
from mindsd_kit.attributes import overridden
from mindsd_kit.config import Config, load_config
from mindsd_kit.errors import ArgumentError
from mindsd_kit.loading import denoisers, devices, placing
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.memory import hardware, placement, weights
from mindsd_kit.loading.memory.hardware import Hardware
from mindsd_kit.loading.memory.placer import held_on_device, is_placed_by_user, models_of
from mindsd_kit.loading.memory.plan import Plan
from mindsd_kit.loading.memory.planner import Planner
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.loading.resolve import ResolvedSpec, resolve
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.loading.transformer_files import TransformerFile
from mindsd_kit.loading.weights import failures_explained
from mindsd_kit.models import FAMILIES, is_denoiser
from mindsd_kit.parallel.checks import ranks_per_job
from mindsd_kit.patching import versions
from mindsd_kit.patching.features.sharded_weights import can_shard_8_bits


def resolve_for_plan(spec: ModelSpec, config: Config, host_memory: str | None) -> tuple[ResolvedSpec, Hardware]:
    """With `--memory`, the device is a card of that size that need not be here, unless it is named as the CPU."""
    host = None if host_memory is None else hardware.parse_bytes(host_memory, "--host-memory")
    name, ranks = spec.device.lower(), ranks_per_job(config)
    if spec.memory is None or name == "cpu":
        resolved = resolve(spec, will_load=False)
        if not hardware.can_plan_for(resolved.device):
            raise ArgumentError(f"{resolved.device} does not tell its free memory; add --memory to plan for a card")
        memory = resolved.memory or (host if resolved.device.type == "cpu" else None)
        if memory is not None:
            return resolved, Hardware(resolved.device, min(memory, host or memory), min(memory, host or memory), True)
        found = hardware.measure(resolved.device)
        return resolved, found._replace(host_memory=(host or found.host_memory) // ranks)
    # The plan is the same for every kind of card, so torch need not know this one.
    is_card = name.partition(":")[0] in ("auto", "cuda", "npu", "xpu")
    device = torch.device("cuda") if is_card else devices.pick_device(name)
    resolved = resolve(dataclasses.replace(spec, device="cpu"), will_load=False)
    dtype = torch.bfloat16 if spec.dtype.lower() == "auto" else devices.pick_dtype(spec.dtype, device)
    dtypes = placing.dtypes_for(resolved.checkpoint, resolved.recipe, spec, device, dtype)
    room = Hardware(device, resolved.memory or 0, (host or hardware.host_memory()) // ranks, True)
    return dataclasses.replace(resolved, device=device, dtypes=dtypes), room


def planner_before_loading(resolved: ResolvedSpec, config: Config, loras: Sequence[Lora]) -> Planner | None:
    """None where the user or `--offload` places the pipeline, or the device allows no plan."""
    spec, built = resolved.spec, {} if resolved.spec.model else models_of(resolved.checkpoint.pipeline)
    if spec.offload or not hardware.can_plan_for(resolved.device):
        return None
    if is_placed_by_user(built):
        if spec.memory is not None:
            raise ArgumentError(f"--memory {spec.memory}: the pipeline is moved or offloaded already; leave it out")
        return None
    if spec.memory is None and any(map(placement.was_placed_by_call, built.values())):
        return None
    room = hardware.measure(resolved.device, resolved.memory, held_on_device(built))
    return planner_for_spec(resolved, room, config, loras)


def tiling_of(resolved: ResolvedSpec) -> bool | None:
    """Whether the VAE decodes in tiles. None leaves that to the plan."""
    spec = resolved.spec
    if spec.vae_tiling is not None:
        return spec.vae_tiling
    if spec.model is not None:
        return resolved.recipe.tiling or None
    return placement.is_tiled_by_user(getattr(resolved.checkpoint.pipeline, "vae", None)) or None


def planner_for_spec(resolved: ResolvedSpec, room: Hardware, config: Config, loras: Sequence[Lora]) -> Planner:
    """On models without weights, where the spec names stored ones."""
    checkpoint, added = resolved.checkpoint, Counter[str]()
    if checkpoint.model is None:
        models = models_of(checkpoint.pipeline)
    else:
        names = (name for name in checkpoint.parts if name not in (*resolved.components, *resolved.recipe.unused))
        models = {name: model for name in names if (model := _empty_model(resolved, name)) is not None}
        added.update({name: _growth(resolved, name, model) for name, model in models.items()})
    first = min((name for name, model in models.items() if is_denoiser(name, model)), default="")
    for lora in loras:
        added[lora.component or first] += lora.path.stat().st_size
    planner = Planner(models, room, config, tiling_of(resolved), checkpoint.index)
    planner.unloaded_bytes, planner.unloaded_loras = added, {lora.component or first for lora in loras}
    return planner


def gains_by_sharding(resolved: ResolvedSpec, planner: Planner, workload: Workload) -> bool:
    """Whether shards would all be resident where one device streams a denoiser, and nothing rules them out."""
    config, models = planner.config, planner.models.values()
    # A request may bring a LoRA, which an older peft cannot load into a sharded model.
    if config.shard_weights is not None or ranks_per_job(config) == 1 or is_peft_version("<", "0.22"):
        return False
    plan = planner.plan(workload)
    streams = any(plan.places[name].streamed for name, need in plan.needs.items() if need.stage == "denoise")
    has_packed = any(file.is_gguf for file in resolved.transformer_files)
    has_packed |= any(map(weights.foreign_quantization, models))
    has_packed |= any(map(quantization.is_quantized, models)) and not can_shard_8_bits()
    if not streams or has_packed or (config.guidance_parallel and config.cache and config.cache.method != "replay"):
        return False
    with overridden(planner, "config", load_config(config, shard_weights=True)):
        return planner.plan(workload).fits


def shrink_text_encoders(resolved: ResolvedSpec, planner: Planner, workload: Workload) -> None:
    """Under `--quantize`, one that is too large for the device is stored in 8 bits."""
    if resolved.spec.quantize is not None and not planner.config.shard_weights:
        plan = planner.plan(workload)
        for name in plan.needs:
            if name.startswith("text_encoder") and plan.is_too_large(name):
                quantization.store_in_8_bits(planner.models[name])


def load_into_place(resolved: ResolvedSpec, planner: Planner, workload: Workload) -> dict[str, Any]:
    """Each model goes where it will rest before the next one is read, and a denoiser does so block by block.

    What stays on the device, and could pass through the host as a whole, is left to the pipeline's own loader.
    """
    plan, loaded = planner.plan(workload), {}
    in_8_bits = [name for name, model in planner.models.items() if quantization.is_quantized(model)]
    is_small = 2 * sum(need.total for need in plan.needs.values()) < plan.hardware.host_memory
    is_plain = plan.is_resident and not any(name.startswith("text_encoder") for name in in_8_bits)
    if planner.config.shard_weights or (is_plain and (is_small or plan.hardware.is_cpu)):
        return {}
    # Text encoders come first, since they are cast as a whole, and the host is still empty.
    for name in sorted(plan.needs, key=lambda name: plan.needs[name].stage == "denoise"):
        with failures_explained(resolved.checkpoint):
            if (model := _load_model(resolved, plan, name, name in in_8_bits)) is not None:
                placement.settle_model(plan, name, model)
                loaded[name] = model
    return loaded


def _load_model(resolved: ResolvedSpec, plan: Plan, name: str, in_8_bits: bool) -> Any:
    """None for one that only the pipeline's own loader can read."""
    checkpoint, dtype = resolved.checkpoint, _dtype_of(resolved, name)
    if plan.needs[name].stage == "denoise":
        kind = resolved.spec.quantize if checkpoint.classes[name] in FAMILIES else None

        def settle(part: str, block: torch.nn.Module) -> None:
            placement.settle(plan, name, part, weights.tensors_of(block))

        return denoisers.load(checkpoint, name, dtype, _file_of(resolved, name), kind, settle)
    part = checkpoint.parts[name]
    argument = {"dtype": dtype} if part.library == "transformers" else versions.dtype_argument(dtype)
    model = part.find_class().from_pretrained(part.repo, subfolder=part.subfolder, **argument)
    if in_8_bits:
        quantization.store_in_8_bits(model)
    return model


def _empty_model(resolved: ResolvedSpec, name: str) -> Any:
    checkpoint, dtype = resolved.checkpoint, _dtype_of(resolved, name)
    if checkpoint.classes[name] in FAMILIES or _file_of(resolved, name):
        kind = resolved.spec.quantize if checkpoint.classes[name] in FAMILIES else None
        return denoisers.skeleton(checkpoint, name, dtype, _file_of(resolved, name), kind)
    model = checkpoint.empty_model(name)
    return weights.cast_empty(model, dtype) if isinstance(model, torch.nn.Module) else None


def _growth(resolved: ResolvedSpec, name: str, empty: Any) -> int:
    """How many bytes more the loaded model has than the empty one."""
    total = sum(weights.sizes_of(weights.tensors_of(empty)))
    if (file := _file_of(resolved, name)) and file.is_gguf:
        return file.path.stat().st_size - total
    if settings := weights.foreign_quantization(empty):  # The empty model has 16 bits a weight.
        return -total * 7 // 10 if re.search(r"load_in_4bit\W+true|int4", settings) else -total // 2
    return quantization.spare_bytes(empty)


def _dtype_of(resolved: ResolvedSpec, name: str) -> torch.dtype:
    return resolved.dtypes.get(name, resolved.dtypes["default"])


def _file_of(resolved: ResolvedSpec, name: str) -> TransformerFile | None:
    return next((file for file in resolved.transformer_files if file.component == name), None)
