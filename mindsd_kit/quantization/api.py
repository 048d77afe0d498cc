"""`quantize`: 8-bit linear layers in the blocks, with the checks that come before any change."""

import logging
from collections import Counter
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError, BackendError, brief, suggest
from mindsd_kit.models import family_of, unsupported
from mindsd_kit.patching import upstream, watching
from mindsd_kit.patching.blocks import execution_device
from mindsd_kit.patching.features.weights_note import note_of, set_note
from mindsd_kit.quantization import products
from mindsd_kit.quantization.conversion import Conversion, describe, is_plain_linear, most_spared, sampled_rows
from mindsd_kit.quantization.linear import Linear8bit
from mindsd_kit.quantization.model_methods import wrap_methods
from mindsd_kit.quantization.rounding import CODE_TYPES, round_weight

logger = logging.getLogger("mindsd_kit")

KINDS = tuple(CODE_TYPES)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def quantize(pipe: object, kind: str) -> None:
    """Make the linear layers of the transformer blocks run in 8 bits, weights and activations both.

    Modulation, embeddings, LoRA factors, text encoders and the VAE stay as they are. So do the few layers whose
    weights round much worse than the others'. It cannot be undone, and what is refused is refused before any change.

    Args:
        pipe: a diffusers pipeline or a bare model, patched or not.
        kind: "fp8" (NVIDIA GPUs from Ada on) or "int8" (from Ampere on, and Ascend). A CPU runs both, slowly.
    """
    if not isinstance(kind, str) or kind.strip().lower() not in KINDS:
        raise ArgumentError(f"kind={brief(kind)} is not known; {suggest(kind, KINDS)}")
    kind = kind.strip().lower()
    parts = {name: upstream.uncompiled(part) for name, part in watching.components(pipe).items()}
    conversions = {part: Conversion(part, kind) for part in parts.values() if family_of(part)}
    if not conversions:
        raise unsupported(parts.get("transformer", parts.get("unet", pipe)))
    for model, conversion in conversions.items():
        _check_weights(model, conversion.chosen)
        for device in {execution_device(model, layer) for layer in conversion.chosen.values()}:
            check_device(kind, device)
    for model, conversion in conversions.items():
        _convert_in_place(conversion)
        logger.info("%s: %s", type(model).__name__, note_of(model))


def quantize_skeleton(model: torch.nn.Module, kind: str) -> None:
    """For a model on meta tensors, whose bytes can then be counted. See also `spare_bytes`."""
    _convert_in_place(Conversion(model, kind.lower()))


def spare_bytes(model: torch.nn.Module) -> int:
    """The most that a quantised skeleton grows by, when its worst layers turn out to stay as they are."""
    layers = [x for x in model.modules() if isinstance(x, Linear8bit) and x.multiplies_in_8_bits]
    growth = sorted(layer.weight.numel() * (layer.compute_dtype.itemsize - 1) for layer in layers)
    return sum(growth[-most_spared(len(layers)) :])


def store_in_8_bits(model: torch.nn.Module) -> None:
    """Halves the memory of any model's linear layers, such as a text encoder's. They are widened to run, on any device.

    Weights that are tied to an embedding stay, and so do those that a half-precision model keeps in float32.
    """
    users = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers: list[Any] = [x for name, x in model.named_modules() if is_plain_linear(x) and "lora_" not in name]
    layers = [layer for layer in layers if _is_plain(layer.weight) and users[layer.weight] == 1]
    del users  # It would keep the 16-bit weights alive.
    narrowest = min((layer.weight.itemsize for layer in layers), default=0)
    if layers := [layer for layer in layers if layer.weight.itemsize == narrowest]:
        for layer in layers:
            Linear8bit.convert(layer, round_weight(layer.weight, torch.int8), multiplies_in_8_bits=False)
        wrap_methods(model)
        set_note(model, describe(layers))


def is_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(module, Linear8bit) for module in model.modules())


def _convert_in_place(conversion: Conversion) -> None:
    layers = conversion.chosen
    conversion.measure(lambda name: layers[name].weight[sampled_rows(layers[name].out_features)])
    for name, layer in layers.items():
        conversion.convert(name, layer.weight)
    conversion.finish()


def _is_plain(weight: torch.Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and weight.dtype in _FLOATS


def check_device(kind: str, device: torch.device) -> None:
    """Raise unless it can run such layers. A model on the CPU is taken to be on its way to any GPU or NPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device.type == "cpu" and accelerator is not None and accelerator.type in ("cuda", "npu"):
        device = accelerator
    if not products.runs_on(device, CODE_TYPES[kind]):
        needs = "an NVIDIA GPU of compute capability {}.{} or more".format(*products.OLDEST_GPU[CODE_TYPES[kind]])
        fix = "or a CPU; use int8, or" if kind == "fp8" else "an Ascend NPU or a CPU;"
        raise BackendError(f"{kind} weights cannot run on {device}: they need {needs}, {fix} leave them as they are")


def _check_weights(model: torch.nn.Module, layers: dict[str, torch.nn.Linear]) -> None:
    model_name = type(model).__name__
    if not layers:
        raise ArgumentError(f"{model_name} has no plain linear layers in its blocks; load it without quantisation")
    if any(layer.weight.is_meta for layer in layers.values()) or upstream.streams_weights(model):
        raise ArgumentError(f"the offload of {model_name} holds its weights; call quantize first, then enable it")
    for name, layer in layers.items():
        if not _is_plain(layer.weight):
            raise ArgumentError(
                f"{name} of {model_name} is quantised or sharded already; load it afresh to change that"
            )
