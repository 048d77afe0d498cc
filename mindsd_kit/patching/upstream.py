"""Every private name of diffusers, transformers, accelerate, peft and torch that the package relies on.

None is needed to import it. tests/patching/test_upstream.py has a contract for each.
"""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from mindsd_kit.kernels.profile.records import DensePath
from mindsd_kit.upstream import write_count

NATIVE = "native"
SPLIT_UNSEEN = "this diffusers does not show whether the model is split over ranks"
_DISPATCH = "diffusers.models.attention_dispatch"

_MISSING = object()


def find(path: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default


# torch.compile


def uncompiled(part: Any) -> Any:
    """The module inside torch.compile's wrapper, or else `part`."""
    return getattr(part, "_orig_mod", part)


def compiled_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    """What `module.compile()` has left, and `Module.__call__` prefers."""
    return vars(module).get("_compiled_call_impl")


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    vars(module).pop("_compiled_call_impl", None)
    if call is not None:
        vars(module)["_compiled_call_impl"] = call


@contextlib.contextmanager
def around_calls(module: torch.nn.Module, wrap: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """`wrap` is given each call of the module, to run. Unlike a hook, it is outside what torch.compile traces."""
    before = compiled_call(module)
    inner = before or module._call_impl
    set_compiled_call(module, lambda *args, **kwargs: wrap(functools.partial(inner, *args, **kwargs)))
    try:
        yield
    finally:
        set_compiled_call(module, before)


# diffusers' attention back ends. Without these names, a processor on another one is reported as making no SDPA call.

_REGISTRY = find(f"{_DISPATCH}:_AttentionBackendRegistry")
NATIVE_BACKEND = find(f"{_DISPATCH}:AttentionBackendName.NATIVE", NATIVE)
dispatch_attention = find(f"{_DISPATCH}:dispatch_attention_fn")


def attention_backends() -> dict[Any, Callable[..., Any]]:
    """diffusers' own table, not a copy."""
    return getattr(_REGISTRY, "_backends", {})


def chosen_kernel(processor: Any) -> str:
    if dispatch_attention is None or not hasattr(processor, "_attention_backend"):
        return NATIVE
    choice = processor._attention_backend or getattr(_REGISTRY, "_active_backend", NATIVE)
    return getattr(choice, "value", choice)


@functools.cache
def dense_path(kernel: str) -> DensePath | None:
    """One of diffusers' attention back ends, to time ours against. None for the native one, which is SDPA."""

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, mask: torch.Tensor | None) -> Any:
        return dispatch_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=scale, backend=kernel)

    return None if kernel == NATIVE else DensePath(f"diffusers' {kernel} back end", run)


def has_chosen_kernel(processor: Any) -> bool:
    return getattr(processor, "_attention_backend", None) is not None or chosen_kernel(processor) != NATIVE


def swap_kernel(processor: Any, choice: Any) -> Any:
    """Returns the choice that was there."""
    before, processor._attention_backend = processor._attention_backend, choice
    return before


# diffusers' context parallelism


def context_of(owner: object) -> Any:
    """The ContextParallelConfig of a model or a processor, or None."""
    return getattr(getattr(owner, "_parallel_config", None), "context_parallel_config", None)


def may_be_split_unseen(model: object) -> bool:
    """Whether `context_of` could miss a split, because diffusers records it under another name."""
    if not (dist.is_available() and dist.is_initialized() and hasattr(model, "enable_parallelism")):
        return False
    config = getattr(model, "_parallel_config", _MISSING)
    return config is not None and not hasattr(config, "context_parallel_config")


def unsplit_processors(model: Any) -> list[str]:
    """The names of those that could take part in a split, and do not."""
    processors = model.attn_processors.items()
    return [name for name, each in processors if hasattr(each, "_parallel_config") and context_of(each) is None]


def split_plan(model: object) -> Any:
    return getattr(model, "_cp_plan", None)


def group_of(context: Any) -> Any:
    return context._flattened_mesh.get_group()


# Hooks, caches and offload


def hooks_of(module: torch.nn.Module) -> Any:
    """diffusers' HookRegistry on this very module, or None."""
    return vars(module).get("_diffusers_hook")


def forget_listed_hooks(model: torch.nn.Module) -> None:
    """A model lists its parts' hooks at its first run, and would miss a cache that is enabled after that."""
    if registry := hooks_of(model):
        registry._child_registries_cache = None


def has_cache_dit(part: object) -> bool:
    return getattr(part, "_is_cached", False)


def cache_config(model: object) -> Any:
    return getattr(model, "_cache_config", None)


def has_deciding_cache(model: torch.nn.Module) -> bool:
    """Whether one of diffusers' caches is on it that skips by the values that it sees, rather than by the step."""
    registries = filter(None, map(hooks_of, model.modules()))
    homes = {type(hook).__module__ for registry in registries for hook in registry.hooks.values()}
    return any(home.endswith("cache") and "taylorseer" not in home for home in homes)


def streams_weights(model: torch.nn.Module) -> bool:
    """Whether group offload keeps copies of the weights, pinned or on disk, that would overwrite new ones."""
    hooks = [hook for registry in filter(None, map(hooks_of, model.modules())) for hook in registry.hooks.values()]
    groups = [hook.group for hook in hooks if hasattr(hook, "group")]
    return any(group.stream is not None or group.offload_to_disk_path for group in groups)


def is_offloaded(model: torch.nn.Module) -> bool:
    """By accelerate, or by diffusers' group offload."""
    names = [name for registry in filter(None, map(hooks_of, model.modules())) for name in registry.hooks]
    return "group_offloading" in names or any(hasattr(module, "_hf_hook") for module in model.modules())


def execution_device(module: torch.nn.Module) -> Any:
    """Where accelerate's hook will move an offloaded module to run, or None."""
    return getattr(getattr(module, "_hf_hook", None), "execution_device", None)


# Pipelines

PROGRESS_BAR = "_progress_bar_config"


def device_of(pipeline: object, default: Any = "cpu") -> torch.device:
    """Where it runs, also when it is offloaded."""
    with contextlib.suppress(StopIteration):  # diffusers raises that for a component without weights.
        return torch.device(getattr(pipeline, "_execution_device", getattr(pipeline, "device", default)))
    return torch.device(default)


def timesteps_run(pipeline: object, scheduled: int) -> int:
    """How many of the `scheduled` timesteps that remain the pipeline's loop will visit."""
    if any(cls.__name__ == "LTXI2VLongMultiPromptPipeline" for cls in type(pipeline).__mro__):
        return max(scheduled - 1, 1)
    if getattr(pipeline, "_denoising_end", None) is not None:  # SDXL leaves the rest to a refiner.
        return min(scheduled, timesteps_planned(pipeline) or scheduled)
    return scheduled


def timesteps_planned(pipeline: object) -> int | None:
    return getattr(pipeline, "_num_timesteps", None)


# peft


def adapter_settings(module: torch.nn.Module) -> list[Any]:
    """Which of a layer's adapters act, and how strongly."""
    return [vars(module)[name] for name in ("scaling", "_active_adapter", "_disable_adapters") if name in vars(module)]


# transformers


def is_recording_attentions(module: torch.nn.Module) -> bool:
    """`output_attentions` is collected without telling the module: by version 4 with a wrapper, and by 5 with hooks."""
    if getattr(vars(module).get("forward"), "__globals__", {}).get("__name__") == "transformers.utils.generic":
        return True
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())


# torch's module hooks


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """True also where it cannot be told."""
    return bool(getattr(module, "_forward_hooks", True))


def module_settings(model: torch.nn.Module) -> list[Any]:
    """What decides a model's output beside its arguments: hooks, processors, adapters, flags and weights."""
    found: list[Any] = []
    for module in model.modules():
        processor, registry = getattr(module, "processor", None), hooks_of(module)
        found += [processor, vars(module).get("forward"), *module._forward_pre_hooks, *module._forward_hooks]
        found += [*(registry.hooks if registry else ()), *map(repr, adapter_settings(module))]
        found += [(id(weight), write_count(weight)) for weight in module.parameters(recurse=False)]
        for value in (*vars(module).values(), *getattr(processor, "__dict__", {}).values()):
            values = value if isinstance(value, list) else [value]  # An IP-Adapter has a list of scales.
            found += [each for each in values if isinstance(each, int | float | str)]
    return found
