"""`load`: reads the weights of a resolved spec, and places them."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from mindsd_kit.config import Config, load_config
from mindsd_kit.loading import loras, placing, planning, ranks, weights
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.memory.placer import Placer, checked_plan
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.loading.pipelines import sibling
from mindsd_kit.loading.resolve import ResolvedSpec
from mindsd_kit.models import family_of
from mindsd_kit.parallel.checks import ranks_per_job
from mindsd_kit.patching.features.sharded_weights import shard_pipeline
from mindsd_kit.quantization import is_quantized, quantize
from mindsd_kit.vae import require_tiling

logger = logging.getLogger("mindsd_kit.notes")

T = TypeVar("T")


class Variant(NamedTuple):
    """What a request may change about the pipeline itself, without loading it again."""

    pipeline_class: type
    loras: tuple[Lora, ...]
    guidance: float | None = None  # of a guider


class LoadedModel:
    """A pipeline with its weights, which can be switched from one variant to another."""

    def __init__(self, resolved: ResolvedSpec, pipeline_class: type, pipeline: Any, dtype: torch.dtype) -> None:
        self.pipeline, self.device, self.dtype = pipeline, resolved.device, dtype
        self.loras: tuple[Lora, ...] | None = None if loras.are_left_on(pipeline) else ()  # None if not known
        self.placer: Placer | None = None  # None where the user or `--offload` has placed it
        self.is_sharded = False
        self._spec = resolved.spec
        self._pipelines = {pipeline_class: pipeline}
        self._guiders = {name: part for name, part in pipeline.components.items() if name.startswith("guider") and part}

    def switch_to(self, variant: Variant) -> Any:
        """Returns the pipeline to call. All variants share their components."""
        if variant.pipeline_class not in self._pipelines:
            self._pipelines[variant.pipeline_class] = sibling(variant.pipeline_class, self.pipeline)
        pipeline = self._pipelines[variant.pipeline_class]
        if pipeline is not self.pipeline and self._spec.offload:  # The hooks follow one pipeline's order.
            placing.place(pipeline, self.device, self._spec)
        self.pipeline = pipeline
        if variant.loras != self.loras:
            self.loras = None  # until they have all loaded
            loras.replace(pipeline, variant.loras)
            self.loras = variant.loras
        for name, guider in self._guiders.items():
            setattr(pipeline, name, guider if variant.guidance is None else guider.new(guidance_scale=variant.guidance))
        return pipeline

    def place_for(self, workload: Workload) -> None:
        if self.placer is not None:
            self.placer.place_for(workload)

    def retrying(self, run: Callable[[], T]) -> T:
        """After running out of memory, `run` runs once more with fewer weights on the device."""
        return run() if self.placer is None else self.placer.retrying(run)


def load(
    resolved: ResolvedSpec,
    variant: Variant | None = None,
    workload: Workload | None = None,
    config: Config | None = None,
) -> LoadedModel:
    """The model in place for this workload and config, ready to patch.

    The default variant is the checkpoint's class with the spec's LoRAs.
    """
    spec, checkpoint, dtypes = resolved.spec, resolved.checkpoint, resolved.dtypes
    variant = variant or Variant(checkpoint.pipeline_class, resolved.loras)
    dtype = dtypes["default"]
    workload, components = workload or Workload.of(checkpoint.pipeline, {}), resolved.components
    config = config or load_config(None)
    planner = planning.planner_before_loading(resolved, config, variant.loras)
    if planner is not None and spec.model is not None:
        if ranks_per_job(config) > 1 and all(
            ranks.of_job(config, planning.gains_by_sharding(resolved, planner, workload))
        ):
            config = planner.config = load_config(config, shard_weights=True)
            logger.info("Sharding the weights over the ranks, so that none has to be streamed")
        planning.shrink_text_encoders(resolved, planner, workload)
        checked_plan(planner, workload)
    if spec.pipeline is None:
        logger.info(f"Loading {spec.model or checkpoint.label} on {resolved.device} in {dtype}")
    if spec.model is not None:
        if planner is not None:
            components = components | planning.load_into_place(resolved, planner, workload)
        pipeline = weights.load_pipeline(
            checkpoint,
            variant.pipeline_class,
            resolved.recipe,
            dtypes,
            components,
            resolved.transformer_files,
            spec.quantize,
        )
    else:
        pipeline = checkpoint.pipeline
        dtype = placing.cast(pipeline, dtypes, spec)
        for name, component in resolved.components.items():
            setattr(pipeline, name, component)

    loaded = LoadedModel(resolved, variant.pipeline_class, pipeline, dtype)
    loaded.switch_to(variant)
    if spec.quantize is not None:  # before the move, since the whole model may not fit on the device
        _quantize_the_rest(pipeline, spec.quantize, has_loaded_in_8_bits=spec.model is not None)
    if spec.vae_tiling is not None and hasattr(getattr(pipeline, "vae", None), "enable_tiling"):
        require_tiling(pipeline.vae, spec.vae_tiling)
    elif spec.model is not None and planning.tiling_of(resolved):
        pipeline.vae.enable_tiling()
    if config.shard_weights:
        shard_pipeline(pipeline, config, resolved.device)
        loaded.is_sharded = True
    if planner is None and config.shard_weights:
        pipeline.to(resolved.device)
    elif planner is None:
        loaded.device = placing.place(pipeline, resolved.device, spec)
    else:
        loaded.placer = Placer(planner, pipeline)
        planning.shrink_text_encoders(resolved, planner, workload)
        loaded.retrying(lambda: loaded.place_for(workload))
    return loaded


def _quantize_the_rest(pipeline: Any, kind: str, has_loaded_in_8_bits: bool) -> None:
    """Denoisers that come from safetensors were quantised as they were read."""
    denoisers = list(filter(family_of, pipeline.components.values())) if has_loaded_in_8_bits else []
    for target in [model for model in denoisers if not is_quantized(model)] if denoisers else [pipeline]:
        quantize(target, kind)
