"""Refuses, from a checkpoint's configs, what would otherwise fail after its weights have loaded."""

import logging
from typing import Any

import torch

from mindsd_kit import quantization
from mindsd_kit.attributes import overridden
from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, brief, suggest
from mindsd_kit.kernels.attention.kernels import why_it_cannot_run
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.parallel.checks import check_processes
from mindsd_kit.patching import patch
from mindsd_kit.patching.features.sharded_weights import check_8_bits


def check_config(config: Config, device: torch.device, skeleton: Any) -> None:
    """What `patch` would refuse, asked of the pipeline without its weights."""
    if skeleton is not None:
        check_backend(config, device)
        with overridden(logging.getLogger("mindsd_kit"), "disabled", True):  # The real patch gives its warnings.
            patch(skeleton, config).remove()
    check_processes(config)


def check_sharding(config: Config, spec: ModelSpec) -> None:
    if config.shard_weights and spec.quantize is not None:
        check_8_bits(f"--quantize {spec.quantize}")
    if config.shard_weights and spec.offload:
        raise ArgumentError("--offload and shard_weights both decide where the weights lie; keep one of the two")
    if config.shard_weights and any(file.endswith(".gguf") for file in spec.transformer or ()):
        raise ArgumentError("shard_weights cannot shard a GGUF --transformer; use a .safetensors file, or write false")


def check_backend(config: Config, device: torch.device) -> None:
    """`patch` cannot tell where the model will run, so these would fail only at the first call."""
    is_sparse = config.method != "dense" or any(rule.method not in (None, "dense") for rule in config.rules)
    if config.backend != "auto" and is_sparse and (reason := why_it_cannot_run(config.backend, device, "full")):
        raise ArgumentError(f"backend: {config.backend} cannot run on {device}, because {reason}. Write backend: auto")
    needs_8bit_kernel = config.precision == "8bit" and (config.backend != "auto" or device.type != "cpu")
    if needs_8bit_kernel and (reason := why_it_cannot_run(config.backend, device, "8bit")):
        raise ArgumentError(f"precision: 8bit cannot run on {device}, because {reason}. Write precision: auto")


def check_quantize(spec: ModelSpec, device: torch.device) -> None:
    if (kind := spec.quantize) is None:
        return
    if kind.lower() not in quantization.KINDS:
        raise ArgumentError(f"--quantize {brief(kind)} is not known; {suggest(kind, quantization.KINDS)}")
    if any(file.endswith(".gguf") for file in spec.transformer or ()):
        raise ArgumentError(f"--quantize {kind}: a GGUF --transformer is quantised already; keep one of the two")
    quantization.check_device(kind.lower(), device)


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
