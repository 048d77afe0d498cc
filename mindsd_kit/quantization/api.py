"""`quantize`: 8-bit linear layers in the blocks, with the checks that come before any change."""

import logging
import re

import torch

from mindsd_kit.errors import ArgumentError, BackendError, brief, suggest
from mindsd_kit.models import Family, family_of, unsupported
from mindsd_kit.patching import upstream, watching
from mindsd_kit.patching.blocks import blocks_of, execution_device
from mindsd_kit.quantization import products
from mindsd_kit.quantization.linear import Linear8bit
from mindsd_kit.quantization.model_methods import wrap_methods
from mindsd_kit.quantization.rounding import CODE_TYPES, round_weight

logger = logging.getLogger("mindsd_kit")

KINDS = tuple(CODE_TYPES)
# Modulation scales every token, and is too small to gain. A LoRA's factors stay as they are, so that it can be changed.
_LEFT_ALONE = re.compile(r"norm|(^|[._])mod($|[._])|modulation|adaln|emb|lora_", re.IGNORECASE)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def quantize(pipe: object, kind: str) -> None:
    """Make the linear layers of the transformer blocks run in 8 bits, weights and activations both.

    Modulation, embeddings, LoRA factors, text encoders and the VAE stay as they are. It cannot be undone, and
    whatever is refused is refused before anything changes.

    Args:
        pipe: a diffusers pipeline or a bare model, patched or not.
        kind: "fp8" (NVIDIA GPUs from Ada and Hopper on) or "int8" (from Ampere on). A CPU runs both, slowly.
    """
    if not isinstance(kind, str) or kind.strip().lower() not in KINDS:
        raise ArgumentError(f"kind={brief(kind)} is not known; {suggest(kind, KINDS)}")
    kind = kind.strip().lower()
    parts = {name: upstream.uncompiled(part) for name, part in watching.components(pipe).items()}
    models = {part: family for part in parts.values() if (family := family_of(part))}
    if not models:
        raise unsupported(parts.get("transformer", parts.get("unet", pipe)))
    chosen = {model: _linear_layers(model, family) for model, family in models.items()}
    for model, layers in chosen.items():
        _check_weights(model, layers)
        for device in {execution_device(model, layer) for layer in layers.values()}:
            check_device(kind, device)
    for model, layers in chosen.items():
        for layer in layers.values():
            Linear8bit.convert(layer, round_weight(layer.weight, CODE_TYPES[kind]))
        wrap_methods(model)
        logger.info("quantised %d linear layers of %s to %s", len(layers), type(model).__name__, kind)


def check_device(kind: str, device: torch.device) -> None:
    """Raise unless it can run such layers. A model on the CPU is taken to be on its way to any GPU or NPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device.type == "cpu" and accelerator is not None and accelerator.type in ("cuda", "npu"):
        device = accelerator
    if not products.runs_on(device, CODE_TYPES[kind]):
        needs = "an NVIDIA GPU of compute capability {}.{} or more".format(*products.OLDEST_GPU[CODE_TYPES[kind]])
        fix = "use int8, or leave them as they are" if kind == "fp8" else "leave them as they are"
        raise BackendError(f"{kind} weights cannot run on {device}: they need {needs}, or a CPU; {fix}")


def _linear_layers(model: torch.nn.Module, family: Family) -> dict[str, torch.nn.Linear]:
    inside = {
        module
        for block in blocks_of(model, family)
        for name, module in block.named_modules()
        if isinstance(module, torch.nn.Linear) and not _LEFT_ALONE.search(name)
        if type(module).forward in (torch.nn.Linear.forward, Linear8bit.forward)  # Any other would be lost.
    }
    return {name: module for name, module in model.named_modules() if module in inside}


def _check_weights(model: torch.nn.Module, layers: dict[str, torch.nn.Linear]) -> None:
    model_name = type(model).__name__
    if not layers:
        raise ArgumentError(f"{model_name} has no plain linear layers in its blocks; load it without quantisation")
    if any(layer.weight.is_meta for layer in layers.values()) or upstream.streams_weights(model):
        raise ArgumentError(f"the offload of {model_name} holds its weights; call quantize first, then enable it")
    for name, layer in layers.items():
        if type(layer.weight) is not torch.nn.Parameter or layer.weight.dtype not in _FLOATS:
            raise ArgumentError(
                f"{name} of {model_name} is quantised or sharded already; load it afresh to change that"
            )
