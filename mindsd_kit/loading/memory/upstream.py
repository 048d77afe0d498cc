"""The private names that the memory plan relies on. tests/memory/test_upstream.py has a contract for each."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from diffusers.hooks.group_offloading import ModuleGroup


def weight_group(tensors: Sequence[torch.Tensor], device: torch.device, stream: Any = None) -> Any:
    """The part of diffusers' group offloading that moves weights, with `onload_()` and `offload_()`.

    With a stream, it pins what is not pinned for the length of the copy, and offloading waits for the device and
    then points the tensors at their host memory again. They are listed singly, since it forgets a module's buffers.
    """
    host = torch.device("cpu")
    return ModuleGroup([], host, device, None, parameters=list(tensors), stream=stream, low_cpu_mem_usage=True)


def block_class_names(model: torch.nn.Module) -> Collection[str]:
    """Those of the models inside it too, such as the language model of a vision-language model."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def kept_in_float32(model: Any, dtype: torch.dtype) -> Collection[str]:
    """The parts of parameter names that `from_pretrained` does not cast. transformers spares them only float16."""
    is_spared = dtype == torch.float16 or not hasattr(model, "_keep_in_fp32_modules_strict")
    return getattr(model, "_keep_in_fp32_modules" if is_spared else "_keep_in_fp32_modules_strict", None) or ()


def never_offloaded(pipeline: Any) -> Collection[str]:
    """The components whose weights the pipeline reads without calling them."""
    return getattr(pipeline, "_exclude_from_cpu_offload", ())


def accelerate_hook(model: torch.nn.Module) -> Any:
    return vars(model).get("_hf_hook")


def replace_accelerate_hook(model: torch.nn.Module, hook: Any) -> None:
    """Removing one and adding the other would also remove whatever has wrapped `forward` since."""
    vars(model)["_hf_hook"] = hook


def has_group_offload(model: torch.nn.Module) -> bool:
    registries = (vars(module).get("_diffusers_hook") for module in model.modules())
    return any(registry is not None and registry.get_hook("group_offloading") for registry in registries)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """What a wrapper such as torchao's or FSDP's holds. None for a tensor that has memory of its own."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    found = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for inner in found if isinstance(inner, torch.Tensor)]
