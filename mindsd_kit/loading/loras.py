"""Puts LoRAs on a pipeline, whole or not at all."""

import contextlib
import copy
import logging
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mindsd_kit.attributes import overridden
from mindsd_kit.errors import ArgumentError, MindsdError, suggest
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.loading.lora_spec import Lora

logger = logging.getLogger("mindsd_kit.notes")

_SECOND_EXPERT = "transformer_2"
_DENOISERS = ("transformer", _SECOND_EXPERT, "unet")
_PREFIX = "mindsd_"
_DOWN = re.compile(r"(\.lora_A|[._]lora[._]down|\.lora_linear_layer\.down)\.weight$")
# From the names of Wan's own code, which DiffSynth keeps, to diffusers'.
_WAN_NAMES = {
    r"\.self_attn\.": ".attn1.",
    r"\.cross_attn\.": ".attn2.",
    r"\.([qkv])\.lora": r".to_\1.lora",
    r"\.o\.lora": ".to_out.0.lora",
    r"\.([kv])_img\.": r".add_\1_proj.",
    r"\.ffn\.0\.": ".ffn.net.0.proj.",
    r"\.ffn\.2\.": ".ffn.net.2.",
}

Weights = dict[str, torch.Tensor]


class _LoaderError(ArgumentError):
    """diffusers failed on a LoRA whose layers fit."""


def check(loras: Sequence[Lora], checkpoint: Checkpoint, skeleton: Any) -> None:
    """Each LoRA is loaded into the pipeline without weights, so that one that does not fit costs no download."""
    name, targets = checkpoint.label, [target for target in _DENOISERS if target in checkpoint.parts]
    for lora in loras:
        if not hasattr(checkpoint.pipeline_class, "load_lora_weights"):
            raise ArgumentError(f"--lora {lora}: {name} takes no LoRA; leave it out, or choose another --model")
        if lora.component is not None and lora.component not in targets:
            raise ArgumentError(f"--lora {lora}: {name} has no {lora.component}; {suggest(lora.component, targets)}")
        if skeleton is not None:
            # The loader may have failed only for lack of the weights, and warns of each copy into a meta tensor.
            with contextlib.suppress(_LoaderError), warnings.catch_warnings(action="ignore"):
                replace(skeleton, [lora])
    if loras and {"transformer", _SECOND_EXPERT} <= set(targets) and not any(lora.component for lora in loras):
        logger.info(f"The LoRAs act on the high-noise expert only. Write {_SECOND_EXPERT}=FILE for the other")


def replace(pipeline: Any, loras: Sequence[Lora]) -> None:
    """Swap the LoRAs of an earlier call for these. Any that the pipeline came with stay."""
    parts = {name: part for name, part in pipeline.components.items() if hasattr(part, "set_adapter")}
    layers = {name: _lora_layers(part) for name, part in parts.items()}
    before = {name: [a for layer in found.values() for a in layer.active_adapters] for name, found in layers.items()}
    for name, part in parts.items():
        for adapter in [adapter for adapter in getattr(part, "peft_config", ()) if adapter.startswith(_PREFIX)]:
            for layer in layers[name].values():
                layer.delete_adapter(adapter)
            del part.peft_config[adapter]
    adapters = {f"{_PREFIX}{index}": lora for index, lora in enumerate(loras)}
    try:
        for adapter, lora in adapters.items():
            _load(pipeline, parts, lora, adapter)
    finally:  # Loading an adapter switches the earlier ones off.
        for name, part in parts.items():
            wanted = [a for a in dict.fromkeys([*before[name], *adapters]) if a in getattr(part, "peft_config", ())]
            for layer in _lora_layers(part).values():
                layer.set_adapter(wanted)
                layer.requires_grad_(False)
                for adapter in adapters.keys() & layer.lora_A.keys():
                    layer.set_scale(adapter, adapters[adapter].strength)


def are_left_on(pipeline: Any) -> bool:
    """As by an earlier session that was not closed."""
    parts = pipeline.components.values()
    return any(adapter.startswith(_PREFIX) for part in parts for adapter in getattr(part, "peft_config", ()))


def _load(pipeline: Any, parts: dict[str, Any], lora: Lora, adapter: str) -> None:
    target = lora.component or next((name for name in _DENOISERS if name in parts), "transformer")
    modules = dict(parts[target].named_modules()) if target in parts else {}
    prefix = "unet." if target == "unet" else "transformer."
    try:
        stored = load_file(lora.path)
    except (OSError, SafetensorError) as error:  # In a batch, hours may have passed since it was checked.
        raise ArgumentError(f"--lora {lora} cannot be read any more ({error}); put the file back") from None
    renamed = _with_known_names(stored, modules, prefix)
    # By its path, a file also brings its metadata. Beside a path, `weight_name` only tells the format.
    source = renamed if renamed.keys() != stored.keys() else str(lora.path)
    options = {"weight_name": "a.safetensors", "use_safetensors": True}
    converted: Weights = {}
    try:
        with out_of_memory_explained("use fewer LoRAs, or --offload"), _with_a_first_expert(pipeline):
            with_config = {"unet_config": parts[target].config} if target == "unet" else {}
            read = pipeline.lora_state_dict(copy.copy(source), **options, **with_config)
            converted = read[0] if isinstance(read, tuple) else read
            second = {"load_into_transformer_2": True} if target == _SECOND_EXPERT else {}
            pipeline.load_lora_weights(source, adapter_name=adapter, **options, **second)
    except MindsdError:
        raise
    except Exception as error:  # Each converter and peft raise their own types.
        if problem := _absent(converted, modules, prefix) or _misshapen(converted, modules, prefix):
            raise _misfit(lora, pipeline, problem) from None
        stage = "failed to load it, although its layers fit" if converted else "does not convert its key names"
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise (_LoaderError if converted else ArgumentError)(
            f"--lora {lora}: diffusers {stage}, for {type(pipeline).__name__} ({reason}); try a newer diffusers"
        ) from error
    # diffusers only logs the weights that it did not use.
    used = sum(adapter in layer.lora_A for part in parts.values() for layer in _lora_layers(part).values())
    offered = sum(bool(_DOWN.search(key)) for key in converted)
    wanted = [parts[target]] if lora.component else parts.values()
    if not any(adapter in getattr(part, "peft_config", ()) for part in wanted):
        raise _misfit(lora, pipeline, "none of its weights was used")
    if (problem := _absent(converted, modules, prefix)) or used < offered:
        raise _misfit(lora, pipeline, problem or f"only {used} of its {offered} layers were used")


def _with_known_names(weights: Weights, modules: Collection[str], prefix: str) -> Weights:
    """DiffSynth and plain peft save a model's own names, with the adapter's among them and no prefix."""
    renamed = {}
    for key, weight in weights.items():
        key = re.sub(r"\.(lora_[AB])\.default\.", r".\1.", key)
        bare = re.sub(r"^(pipe\.(dit|vace)\d?\.|base_model\.model\.)", "", key)
        if bare.partition(".lora_")[0] not in modules:
            for old, new in _WAN_NAMES.items():
                bare = re.sub(old, new, bare)
        renamed[key] = prefix + bare, weight
    is_plain = all(re.search(r"\.lora_[AB]\.weight$", key) for key in renamed)
    if is_plain and any(name.removeprefix(prefix).partition(".lora_")[0] in modules for name, _ in renamed.values()):
        return dict(renamed.values())
    if all(key.startswith("blocks.") for key in renamed) and any(".self_attn." in key for key in renamed):
        return {f"diffusion_model.{key}": weight for key, (_, weight) in renamed.items()}  # with alphas, for diffusers
    return {key: weight for key, (_, weight) in renamed.items()}


def _layers_of(weights: Weights, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Each adapted layer's name, and its two matrices or None."""
    pattern = rf"{re.escape(prefix)}(.+)\.lora_[AB]\.weight"
    for name in dict.fromkeys(found[1] for key in weights if (found := re.fullmatch(pattern, key))):
        yield name, weights.get(f"{prefix}{name}.lora_A.weight"), weights.get(f"{prefix}{name}.lora_B.weight")


def _absent(weights: Weights, modules: Collection[str], prefix: str) -> str | None:
    for name, down, up in _layers_of(weights, prefix):
        if name not in modules:
            return f"the model has no {name}"
        if down is None or up is None:
            return f"{name} has only one of its two matrices"
    return None


def _misshapen(weights: Weights, modules: dict[str, Any], prefix: str) -> str | None:
    for name, down, up in _layers_of(weights, prefix):
        shape = [*up.shape[:1], *down.shape[1:2]]
        wanted = [getattr(modules[name], side, 0) for side in ("out_features", "in_features")]
        if all(wanted) and shape != wanted:
            return f"{name} is {shape} in the file, and {wanted} in the model"
        if up.shape[1:2] != down.shape[:1]:
            return f"the two matrices of {name} differ in rank"
    return None


def _with_a_first_expert(pipeline: Any) -> contextlib.AbstractContextManager[None]:
    """diffusers reads the first expert's config even to load into the second, and Wan 2.2 may have only that."""
    if getattr(pipeline, "transformer", True) is not None:
        return contextlib.nullcontext()
    return overridden(pipeline, "transformer", getattr(pipeline, _SECOND_EXPERT, None))


def _lora_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _misfit(lora: Lora, pipeline: Any, reason: str) -> ArgumentError:
    return ArgumentError(
        f"--lora {lora} does not fit {type(pipeline).__name__} ({reason}); use a LoRA made for this model"
    )
