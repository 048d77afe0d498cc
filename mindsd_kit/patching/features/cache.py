"""What the two step caches share: the cases in which they are disabled, and how they say so."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from mindsd_kit.cache.schedulers import renews_noise
from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.patching import upstream
from mindsd_kit.patching.context import Pass, State
from mindsd_kit.patching.patched_model import Feature, PatchedModel
from mindsd_kit.sparse import schedule

Call = Callable[..., Any]
_TAKEN = "already has a cache"
_RENEWS = "{} renews its noise at each step, so its steps have little in common"


class _Readiness(State):
    is_known = False
    obstacle: str | None = None


class StepCache(Feature):
    method: ClassVar[str]

    def __init__(self, patched: PatchedModel) -> None:
        super().__init__(patched)
        assert self.config.cache is not None
        self.cache = self.config.cache

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return config.cache is not None and config.cache.method == cls.method

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        if not self.cache.from_preset and (obstacle := self.obstacle(target, model)):
            fix = "disable that, or remove" if obstacle.endswith(_TAKEN) else "remove"
            raise ConfigError(f"cache: {obstacle}; {fix} the `cache` key")

    def begin_pass(self, current: Pass) -> None:
        if current.traced:
            self.disable(current, "the model is called from inside a compiled graph")

    def around(self, current: Pass, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        readiness = current.generation.state(_Readiness, self)
        if not readiness.is_known:  # The user may have changed the pipeline since the last generation.
            readiness.is_known, readiness.obstacle = True, self.obstacle(current.pipeline, current.model)
            self.install(current.model)
            self._check_sampler(current)
        if current.step is None or torch.is_grad_enabled():
            self._say(current, "the step is not known" if current.step is None else "gradients are on")
        elif readiness.obstacle:
            self._say(current, readiness.obstacle)
        else:
            return self.cached(current, current.step, call, args, kwargs)
        return call(*args, **kwargs)

    def cached(self, current: Pass, step: schedule.Step, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def obstacle(self, pipeline: object, model: Any) -> str | None:
        if upstream.has_cache_dit(pipeline) or upstream.has_cache_dit(model) or _has_diffusers_cache(model):
            return f"{type(model).__name__} {_TAKEN}"
        if not self.patched.family.cacheable:
            return f"the step cache does not support {type(model).__name__}, whose family has cacheable=False"
        return None

    def disable(self, current: Pass, reason: str) -> None:
        """For the rest of the generation."""
        current.generation.state(_Readiness, self).obstacle = reason
        self._say(current, reason)

    def protected(self, step: schedule.Step) -> tuple[int, int]:
        """How many steps at each end the `dense_*` keys name."""
        return (
            schedule.how_many(self.config.dense_first_steps, step),
            schedule.how_many(self.config.dense_last_steps, step),
        )

    def _check_sampler(self, current: Pass) -> None:
        if renews_noise(current.scheduler):
            reason = _RENEWS.format(type(current.scheduler).__name__)
            if self.cache.from_preset:
                self.disable(current, reason)
            else:
                current.generation.note(f"the cache may give quite another result: {reason}")

    def _say(self, current: Pass, reason: str) -> None:
        generation = current.generation
        (generation.note if self.cache.from_preset else generation.cannot)(f"steps were not cached: {reason}")


def _has_diffusers_cache(model: torch.nn.Module) -> bool:
    """Also one from a function such as `apply_first_block_cache`, which the model does not know of."""
    registries = filter(None, map(upstream.hooks_of, model.modules()))
    homes = {type(hook).__module__ for registry in registries for hook in registry.hooks.values()}
    return bool(getattr(model, "is_cache_enabled", False)) or any(x.endswith(("cache", "broadcast")) for x in homes)
