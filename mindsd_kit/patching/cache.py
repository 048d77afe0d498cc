"""The `cache` key: diffusers' FirstBlockCache."""

import inspect
from typing import Any

from diffusers import FirstBlockCacheConfig

from mindsd_kit.errors import ConfigError
from mindsd_kit.patching.families import Family


def check(target: object, model: Any, family: Family, is_ours: bool) -> None:
    """Raise unless the cache can be switched on. `is_ours` says that the present one, if any, is about to go."""
    has_cache = getattr(model, "is_cache_enabled", False) and not is_ours
    if has_cache or any(getattr(part, "_is_cached", False) for part in (target, model)):  # the latter is cache-dit's
        raise ConfigError(f"cache: {type(model).__name__} already has a cache; disable that, or remove the `cache` key")
    # The cache keeps guidance branches apart by a context, which the pipeline must enter.
    calls = (inspect.unwrap(vars(cls)["__call__"]) for cls in type(target).__mro__ if "__call__" in vars(cls))
    has_context = any("cache_context" in call.__code__.co_names for call in calls)
    # A ControlNet's hints are added between blocks, so a cached step would get them twice.
    if not (has_context and family.cacheable and hasattr(model, "enable_cache")) or hasattr(target, "controlnet"):
        raise ConfigError(
            f"cache: diffusers' FirstBlockCache does not support {type(target).__name__}; remove the `cache` key"
        )


def enable(model: Any, threshold: float) -> list[dict[str, object]]:
    """Switch the cache on, and return its stores, which must be emptied when a generation begins."""
    before = _hooks(model)
    try:
        model.enable_cache(FirstBlockCacheConfig(threshold=threshold))
    except (ValueError, IndexError) as error:
        for registry, name in _hooks(model) - before:
            registry.remove_hook(name, recurse=False)
        raise ConfigError(
            f"cache: diffusers' FirstBlockCache does not support {type(model).__name__} ({error}); "
            "remove the `cache` key"
        ) from None
    if hasattr(model, "_diffusers_hook"):
        model._diffusers_hook._child_registries_cache = None  # An earlier run listed the hooks, without these.
    return [registry.hooks[name].state_manager._state_cache for registry, name in _hooks(model) - before]


def disable(model: Any) -> None:
    if isinstance(model._cache_config, FirstBlockCacheConfig):  # The user may have switched it off already.
        model.disable_cache()


def _hooks(model: Any) -> set[tuple[Any, str]]:
    registries = [module._diffusers_hook for module in model.modules() if hasattr(module, "_diffusers_hook")]
    return {(registry, name) for registry in registries for name in registry.hooks}
