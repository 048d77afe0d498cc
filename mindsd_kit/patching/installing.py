"""Puts a patch on a model, and takes it off again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from mindsd_kit.config.schema import CACHE_NEEDS_ONE_PROCESS
from mindsd_kit.errors import ConfigError
from mindsd_kit.patching import cache, seam, ulysses, versions
from mindsd_kit.patching.site import Site


def check(target: object, model: Any, site: Site) -> None:
    """Raise, before anything is changed, unless `site` can replace the model's present patch."""
    config, present = site.engine.config, seam.installed_site(model)
    if config.cache is not None:
        cache.check(target, model, site.family, is_ours=present is not None and present.engine.config.cache is not None)
    was_split_by_us = present is not None and present.engine.config.ulysses > 1
    if config.ulysses > 1:
        ulysses.check(model, site.family, config.ulysses, was_split_by_us)
        versions.require_ulysses()
    if config.cache is not None and ulysses.context_of(model) is not None and not was_split_by_us:
        raise ConfigError(f"cache: {CACHE_NEEDS_ONE_PROCESS}")


@contextlib.contextmanager
def offload_lifted(target: Any, ulysses_degree: int = 1) -> Iterator[None]:
    """Model offload and a split both wrap `forward`, and offload rewraps it after every call, so it goes outside."""
    sites = [seam.installed_site(hook.model) for hook in getattr(target, "_all_hooks", None) or ()]
    lifted = bool(sites) and max([ulysses_degree, *(site.engine.config.ulysses for site in sites if site)]) > 1
    if lifted:
        target.remove_all_hooks()
    try:
        yield
    finally:
        if lifted:
            target.enable_model_cpu_offload(device=target._offload_device)


def replace_all(sites: dict[torch.nn.Module, Site]) -> None:
    """Install every site or, on any error, go back to the patches that were there."""
    previous = {model: seam.installed_site(model) for model in sites}
    try:
        for model, site in sites.items():
            uninstall(model)
            _install(model, site)
    except BaseException:
        for model, earlier in previous.items():
            uninstall(model)
            if earlier is not None:
                _install(model, earlier)
        raise


def _install(model: torch.nn.Module, site: Site) -> None:
    # A config has at most one of these two, and each cleans up after its own failure.
    config = site.engine.config
    if config.cache is not None:
        site.cache_stores = cache.enable(model, config.cache.threshold)
    if config.ulysses > 1:
        ulysses.enable(model, config.ulysses)
    seam.install(model, site)


def uninstall(model: torch.nn.Module) -> None:
    if (site := seam.installed_site(model)) is None:
        return
    seam.uninstall(model)
    if site.engine.config.cache is not None:
        cache.disable(model)
        site.cache_stores = []
    if site.engine.config.ulysses > 1:
        ulysses.disable(model)
