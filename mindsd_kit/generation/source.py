"""Finds and checks the pipeline that the options name, loads it, and sets it up for each job."""

import functools
import inspect
import logging
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import diffusers

from mindsd_kit.config import Config
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.errors import ArgumentError
from mindsd_kit.generation import framing
from mindsd_kit.generation.calls import Call, Caller
from mindsd_kit.generation.job import Job, Problems
from mindsd_kit.generation.pipeline_call import Parameters, is_modular
from mindsd_kit.loading import checks, devices, factories, loras, placing, ranks, transformer_files, weights
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.options import PipelineOptions
from mindsd_kit.loading.recipes import recipe_of
from mindsd_kit.patching.quantization import quantize

logger = logging.getLogger("mindsd_kit.notes")


class Setup(NamedTuple):
    """What a job asks of the pipeline itself, beside the arguments of its call."""

    pipeline_class: type
    loras: tuple[Lora, ...]
    guidance: float | None  # of a guider


class Source:
    """A pipeline that is known to take the options and the jobs. The weights of a `--model` are not loaded yet."""

    def __init__(self, options: PipelineOptions, jobs: Sequence[Job], config: Config | None = None) -> None:
        self.options = options
        for flag, value in (("--fps", options.fps), ("--flow-shift", options.flow_shift)):
            if value is not None and math.isnan(value):
                raise ArgumentError(f"{flag} {value} is not a number; give a positive one")
        if options.model is not None and options.pipeline is not None:
            raise ArgumentError(f"--model {options.model} and --pipeline {options.pipeline} both name one; keep one")
        self.device = ranks.own_device(devices.pick_device(options.device))
        self.dtype = devices.pick_dtype(options.dtype, self.device)
        if options.offload and self.device.type == "cpu":
            raise ArgumentError("--offload frees an accelerator's memory, but the device is the CPU; leave it out")
        checks.check_quantize(options, self.device)
        self._loras = tuple(map(Lora.parse, options.lora or ()))

        if options.model is not None:
            self.checkpoint = Checkpoint.read(os.path.expanduser(options.model))
        else:
            built = factories.build(options.pipeline) if options.pipeline else load_demo_pipeline(self.dtype)
            self.checkpoint = Checkpoint.of(built)
        self.recipe = recipe_of(self.checkpoint)
        if config is not None:
            checks.check_parallel(self.checkpoint, set(map(self._class_for, jobs)), config)
            checks.check_patch(self.checkpoint, config, self.device)
        self._callers: dict[type, Caller] = {}
        self._first = jobs[0] if jobs else Job()
        self.fps = self.caller(self._first).fps
        self._check_jobs(jobs)
        self.setups = {self.setup(job) for job in jobs}
        if len(self.setups) > 1 and any(setup.loras != self._loras for setup in self.setups):
            checks.check_loras_can_change(options)
        self._files = transformer_files.parse(options.transformer or (), self.checkpoint)
        self._ready = (
            {} if options.flow_shift is None else checks.shifted_scheduler(self.checkpoint, options.flow_shift)
        )
        can_tile = hasattr(self.checkpoint.component_class("vae"), "enable_tiling")
        if options.vae_tiling and not can_tile:
            raise ArgumentError(f"--vae-tiling: {self.caller(self._first).name} has no VAE that tiles; leave it out")
        if options.model is not None:
            checks.check_experts(self.checkpoint)
            weights.check_packages(self.checkpoint, self.recipe)
            self._ready |= weights.load_tokenizers(self.checkpoint, self.recipe)

    def caller(self, job: Job) -> Caller:
        if (kind := self._class_for(job)) not in self._callers:
            pipeline = self.checkpoint.pipeline
            has_guider = "guider" in (pipeline.components if is_modular(pipeline) else self.checkpoint.parts)
            self._callers[kind] = Caller(
                pipeline if is_modular(pipeline) else kind, self.options, self.recipe, has_guider
            )
        return self._callers[kind]

    def call(self, job: Job) -> Call:
        return self.caller(job).call(job)

    def call_arguments(self, job: Job) -> dict[str, Any]:
        """The pipeline's arguments, without the generator and the output type. Reads the job's pictures."""
        return self.call(job).arguments

    def load(self) -> Any:
        """The pipeline, ready to patch. Call this once. Where all jobs have one setup, it is ready for them."""
        options, pipeline, kind = self.options, self.checkpoint.pipeline, self._class_for(self._first)
        dtypes = placing.dtypes_for(self.checkpoint, self.recipe, options, self.device, self.dtype)
        self.dtype = dtypes["default"]
        if options.pipeline is None:
            logger.info(f"Loading {options.model or 'the demo model'} on {self.device} in {self.dtype}")
        if options.model is not None:
            pipeline = weights.load_pipeline(self.checkpoint, kind, self.recipe, dtypes, self._ready, self._files)
        else:
            self.dtype = placing.cast(pipeline, dtypes, options)
            for name, component in self._ready.items():
                setattr(pipeline, name, component)
        self._pipelines = {kind: pipeline}
        self._guiders = {name: part for name, part in pipeline.components.items() if name.startswith("guider") and part}
        self.running = pipeline
        self._loaded_loras: tuple[Lora, ...] | None = ()
        self._apply(self.setup(self._first) if len(self.setups) == 1 else Setup(kind, self._loras, None))
        if options.quantize is not None:  # before the move, since the whole model may not fit on the device
            quantize(pipeline, options.quantize)
        if options.vae_tiling or (options.vae_tiling is None and options.model is not None and self.recipe.tiling):
            pipeline.vae.enable_tiling()
        elif options.vae_tiling is False and hasattr(getattr(pipeline, "vae", None), "disable_tiling"):
            pipeline.vae.disable_tiling()  # The user's function may have enabled it.
        self.device = placing.place(pipeline, self.device, options)
        return pipeline

    def pipeline_for(self, job: Job) -> Any:
        """The loaded pipeline or one on the same components, with the job's LoRAs and guider."""
        return self._apply(self.setup(job))

    def _apply(self, setup: Setup) -> Any:
        if setup.pipeline_class not in self._pipelines:
            self._pipelines[setup.pipeline_class] = _sibling(setup.pipeline_class, self.running)
        pipeline = self._pipelines[setup.pipeline_class]
        if pipeline is not self.running and self.options.offload:  # The hooks follow one pipeline's order.
            placing.place(pipeline, self.device, self.options)
        self.running = pipeline
        if setup.loras != self._loaded_loras:
            self._loaded_loras = None  # until they have all loaded
            loras.replace(pipeline, setup.loras)
            self._loaded_loras = setup.loras
        for name, guider in self._guiders.items():
            setattr(pipeline, name, guider if setup.guidance is None else guider.new(guidance_scale=setup.guidance))
        return pipeline

    def setup(self, job: Job) -> Setup:
        guidance = job.guidance if self.caller(job).uses_guider else None
        return Setup(self._class_for(job), self._loras if job.lora is None else job.lora, guidance)

    def _class_for(self, job: Job) -> type:
        own = self.checkpoint.pipeline_class
        given, other = ("video", self.recipe.with_video) if job.video else ("image", self.recipe.with_image)
        is_stored = isinstance(self.checkpoint.pipeline, type)
        if is_stored and other and getattr(job, given) and not _parameters(own).takes(given):
            return getattr(diffusers, other, own)
        return own

    def _check_jobs(self, jobs: Sequence[Job]) -> None:
        checkpoint, problems = self.checkpoint, Problems()
        is_flux = checkpoint.classes.get("transformer") == "FluxTransformer2DModel"
        is_unguided = is_flux and not checkpoint.config("transformer").get("guidance_embeds")  # as in schnell
        name = self.caller(self._first).name
        loras.check(self._loras, checkpoint.pipeline_class, name, checkpoint.parts)
        for job in jobs:
            with problems.at(job.file, job.line):
                self.caller(job).check(job)
                loras.check(job.lora or (), checkpoint.pipeline_class, name, checkpoint.parts)
                if checkpoint.model is not None:
                    framing.check_size(job, self.recipe)
                if is_unguided and (job.guidance or 0) > 1:
                    raise ArgumentError(f"guidance {job.guidance:g}: this FLUX model has no guidance; leave it out")
        problems.raise_any()
        for warning in filter(None, dict.fromkeys(self.caller(job).warning(job) for job in jobs)):
            logger.warning(warning)


_parameters = functools.cache(Parameters.of)


def _sibling(pipeline_class: type, pipeline: Any) -> Any:
    """Unlike `from_pipe`, this never casts the components that the two share."""
    available = {**pipeline.config, **pipeline.components}
    taken = inspect.signature(pipeline_class).parameters
    sibling = pipeline_class(**{name: value for name, value in available.items() if name in taken})
    sibling.set_progress_bar_config(disable=True)  # Only a batch has several.
    return sibling
