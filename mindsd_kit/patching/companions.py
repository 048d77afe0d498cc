"""Refuses what other libraries have put on a model, where it would let the ranks of a generation drift apart."""

from typing import Any

from mindsd_kit.errors import ConfigError
from mindsd_kit.patching import upstream


def check_companions(key: str, pipeline: object, model: Any) -> None:
    if upstream.context_of(model) is not None:
        raise ConfigError(f"{key}: enable_parallelism was already called, which works as it is; remove the key")
    if upstream.has_cache_dit(pipeline) or upstream.has_cache_dit(model) or upstream.has_deciding_cache(model):
        raise ConfigError(
            f"{key}: {type(model).__name__} has a cache that would let each rank skip other steps; "
            "disable it, and use the `cache` key, whose ranks decide together"
        )


def check_processors(model: Any) -> None:
    """A processor that was set after diffusers' `enable_parallelism` would attend only its own rank's tokens."""
    for name in upstream.unsplit_processors(model) if upstream.context_of(model) is not None else ():
        raise ConfigError(f"{name} was replaced after the model was split over ranks; load adapters first, then split")
