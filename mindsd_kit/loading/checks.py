"""Refuses, from a checkpoint's configs, what would otherwise fail after its weights have loaded."""

import inspect
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch
from diffusers.utils import is_peft_version

from mindsd_kit.config import Config, load_config
from mindsd_kit.errors import ArgumentError, brief, suggest
from mindsd_kit.kernels.attention.kernels import why_it_cannot_run
from mindsd_kit.loading.checkpoint import Checkpoint, load_failure
from mindsd_kit.loading.options import PipelineOptions
from mindsd_kit.loading.recipes import recipe_of
from mindsd_kit.models import FAMILIES
from mindsd_kit.parallel import checks as parallel_checks
from mindsd_kit.patching import installing, quantization, versions
from mindsd_kit.patching.api import check_rules
from mindsd_kit.patching.features import guidance
from mindsd_kit.patching.patch_state import Patch


def check_parallel(checkpoint: Checkpoint, pipeline_classes: Iterable[type], config: Config) -> None:
    # The user's own pipeline may be a subclass, which `patch` judges by its loop.
    if config.guidance_parallel and checkpoint.model is not None:
        for pipeline_class in pipeline_classes:
            guidance.check_pipeline(pipeline_class.__name__)
    for component, class_name in _denoisers(checkpoint).items():
        if config.ulysses > 1:
            heads = checkpoint.config(component).get("num_attention_heads", 0)
            parallel_checks.check_splittable(class_name, FAMILIES[class_name], heads, config.ulysses)
    parallel_checks.check_processes(config.ulysses, config.guidance_parallel)
    if config.ulysses > 1:
        versions.require_ulysses()


def check_patch(checkpoint: Checkpoint, config: Config, device: torch.device) -> None:
    """What `patch` would refuse, asked of models without weights. The loop's part is in `check_parallel`."""
    if checkpoint.model is None:
        return
    check_backend(config, device)
    pipeline = checkpoint.pipeline
    known = inspect.signature(pipeline).parameters if isinstance(pipeline, type) else pipeline.components
    others = [name for name, class_name in checkpoint.classes.items() if class_name not in FAMILIES]
    check_rules(config, [name for name in known if name not in others])
    if config.ulysses == 1 and (config.cache is None or config.cache.from_preset):
        return
    made = Patch(load_config(config, guidance_parallel=False), None)
    for name, class_name in _denoisers(checkpoint).items():
        settings = checkpoint.config(name)
        try:
            with torch.device("meta"):
                model = checkpoint.component_class(name).from_config(settings)
        except Exception as error:  # A damaged config raises anything.
            raise load_failure(checkpoint.model, error) from None
        for feature in installing.patched_model_for(name, model, FAMILIES[class_name], made).features:
            feature.check(pipeline, model, None)


def check_backend(config: Config, device: torch.device) -> None:
    """`patch` cannot tell where the model will run, so these would fail only at the first call."""
    is_sparse = config.method != "dense" or any(rule.method not in (None, "dense") for rule in config.rules)
    if config.backend != "auto" and is_sparse and (reason := why_it_cannot_run(config.backend, device, "full")):
        raise ArgumentError(f"backend: {config.backend} cannot run on {device}, because {reason}. Write backend: auto")
    needs_8bit_kernel = config.precision == "8bit" and (config.backend != "auto" or device.type != "cpu")
    if needs_8bit_kernel and (reason := why_it_cannot_run(config.backend, device, "8bit")):
        raise ArgumentError(f"precision: 8bit cannot run on {device}, because {reason}. Write precision: auto")


def _denoisers(checkpoint: Checkpoint) -> dict[str, str]:
    """The class of each that will be loaded. The folder of an unused one may be missing."""
    unused = recipe_of(checkpoint).unused
    return {name: kind for name, kind in checkpoint.classes.items() if kind in FAMILIES and name not in unused}


def check_quantize(options: PipelineOptions, device: torch.device) -> None:
    if (kind := options.quantize) is None:
        return
    if kind.lower() not in quantization.KINDS:
        raise ArgumentError(f"--quantize {brief(kind)} is not known; {suggest(kind, quantization.KINDS)}")
    if any(file.endswith(".gguf") for file in options.transformer or ()):
        raise ArgumentError(f"--quantize {kind}: a GGUF --transformer is quantised already; keep one of the two")
    if not find_spec("torchao"):
        raise ArgumentError(f"--quantize {kind} needs a package; run `pip install torchao`")
    quantization.check_device(kind.lower(), device)


def check_loras_can_change(options: PipelineOptions) -> None:
    """The rows' own LoRAs load onto layers that are quantised already."""
    if options.quantize is not None and is_peft_version("<", "0.22"):
        raise ArgumentError(
            f"--quantize {options.quantize}: rows with LoRAs of their own need peft 0.22; "
            "run `pip install --upgrade peft`, or give the LoRAs as --lora"
        )


def check_experts(checkpoint: Checkpoint) -> None:
    """Wan 2.2 may come with one expert, if that one has all the steps."""
    if "boundary_ratio" not in checkpoint.index:
        return
    boundary = checkpoint.index["boundary_ratio"] or 0
    for expert, is_used, value in (("transformer", boundary < 1, 1.0), ("transformer_2", boundary > 0, "null")):
        if is_used and expert not in checkpoint.parts:
            raise ArgumentError(
                f"--model {checkpoint.model} has no {expert}, and its boundary_ratio gives steps to one; "
                f'write "boundary_ratio": {value} in its index'
            )


def shifted_scheduler(checkpoint: Checkpoint, shift: float) -> dict[str, Any]:
    """The components that `--flow-shift` replaces."""
    built = getattr(checkpoint.pipeline, "scheduler", None)
    kind = type(built) if built else checkpoint.component_class("scheduler")
    if kind is None:
        raise ArgumentError(f"--flow-shift {shift:g}: this pipeline has no scheduler; leave it out")
    config = built.config if built else checkpoint.config("scheduler")
    key = "flow_shift" if config.get("use_flow_sigmas") else "shift"
    label = f"--flow-shift {shift:g}: this model's {kind.__name__}"
    if config.get("use_dynamic_shifting"):
        raise ArgumentError(f"{label} takes its shift from the picture's size; leave it out")
    if key not in inspect.signature(kind).parameters:
        raise ArgumentError(f"{label} has no flow shift; leave it out")
    return {"scheduler": kind.from_config(config, **{key: shift})}
