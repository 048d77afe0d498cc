"""A model's weights in the parts that are placed as one: each repeated block, and the rest."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from mindsd_kit.loading.memory import upstream
from mindsd_kit.models import family_of
from mindsd_kit.patching.blocks import blocks_of

REST = ""  # the name of the part that is outside all blocks


def blocks_by_name(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    if family := family_of(model):
        blocks = set(blocks_of(model, family))
    else:
        classes = upstream.block_class_names(model)
        lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        blocks = {block for each in lists for block in each if type(block).__name__ in classes}
    found: dict[str, torch.nn.Module] = {}
    for name, module in model.named_modules():
        if module in blocks and not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = module
    return found


def tensors_of(module: torch.nn.Module, without: Collection[torch.nn.Module] = ()) -> list[torch.Tensor]:
    """Its parameters and buffers, but for those of the modules in `without`."""
    modules = (each for _, each in module.named_modules(memo=set(without)))
    found = (x for each in modules for x in (*each.parameters(recurse=False), *each.buffers(recurse=False)))
    return list({id(x): x for x in found}.values())


def parts_of(model: torch.nn.Module) -> dict[str, list[torch.Tensor]]:
    blocks = blocks_by_name(model)
    return {REST: tensors_of(model, blocks.values())} | {name: tensors_of(block) for name, block in blocks.items()}


def sizes_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """In bytes, for each allocation."""
    inside = ((x, upstream.inner_tensors(x)) for x in tensors)
    return [size for x, inner in inside for size in ([x.nbytes] if inner is None else sizes_of(inner))]


def foreign_quantization(model: Any) -> str:
    """The settings, as text, of a checkpoint that bitsandbytes or the like has quantised. GGUF needs no such care."""
    config, key = getattr(model, "config", None), "quantization_config"
    settings = str((config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)) or "").lower()
    return "" if "gguf" in settings else settings


def cast_empty(model: Any, dtype: torch.dtype) -> Any:
    """Gives a model on meta tensors the types that `from_pretrained` would."""
    if hasattr(model, "tie_weights"):  # Building it empty has parted them.
        model.tie_weights()
    kept = set(upstream.kept_in_float32(model, dtype))
    for name, x in model.named_parameters():
        if x.is_floating_point() and x.element_size() > 1:
            x.data = x.data.to(dtype if kept.isdisjoint(name.split(".")) else torch.float32)
    return model
