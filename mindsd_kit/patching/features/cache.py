"""What the two step caches share: where they can go, and when they stand back."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.patching import block_stack, upstream
from mindsd_kit.patching.context import Pass, State
from mindsd_kit.patching.patched_model import Feature, PatchedModel
from mindsd_kit.sparse import schedule

Call = Callable[..., Any]
_TAKEN = "already has a cache"


class CacheState(State):
    def __init__(self) -> None:
        self.records: dict[Hashable, Any] = {}
        self.kept: Any = None

    def release(self) -> None:
        if isinstance(self.kept, tuple):
            self.kept[1].drop_gap()
        self.kept = None


class StepCache(Feature):
    method: ClassVar[str]
    after_first: ClassVar[bool] = False

    def __init__(self, patched: PatchedModel) -> None:
        super().__init__(patched)
        assert self.config.cache is not None
        self.cache = self.config.cache

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return config.cache is not None and config.cache.method == cls.method

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        if not self.cache.from_preset and (obstacle := self._obstacle(target, model)):
            fix = "disable that, or remove" if obstacle.endswith(_TAKEN) else "remove"
            raise ConfigError(f"cache: {obstacle}; {fix} the `cache` key")

    def install(self, model: Any) -> None:
        if stack := block_stack.find(model, self.patched.family, self.after_first):
            block_stack.install(stack)

    def remove(self, model: Any) -> None:
        block_stack.remove(model)

    def begin_pass(self, current: Pass) -> None:
        if current.traced:
            self._stand_back(current, "the model is called from inside a compiled graph")

    def around(self, current: Pass, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        records = current.generation.state(CacheState).records
        if self not in records:  # The user may have enabled a cache since the last generation.
            records[self] = self._obstacle(current.pipeline, current.model)
            self.install(current.model)  # Or replaced a list, whose blocks would then run on top of their residual.
        if current.step is None:
            obstacle = "the step is not known"
        else:
            obstacle = "gradients are on" if torch.is_grad_enabled() else records[self]
        if obstacle:
            self._stand_back(current, obstacle)
            return call(*args, **kwargs)
        return self.cached(current, call, args, kwargs)

    def cached(self, current: Pass, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def state(self, current: Pass, make: Callable[[], Any]) -> Any:
        """What is kept in this window, for whichever model ran last."""
        state = current.generation.state(CacheState)
        if state.kept is None:
            state.kept = make()
        return state.kept

    def was_cut(self, current: Pass, cut: block_stack.Cut) -> bool:
        """After a computed pass: whether it left residuals. If not, the cache rests for this generation."""
        if not cut.found:
            reason = f"{type(current.model).__name__} does not loop over its lists of blocks"
            current.generation.state(CacheState).records[self] = reason
        return bool(cut.found)

    def protected(self, step: schedule.Step) -> tuple[int, int]:
        """How many steps at each end the `dense_*` keys name."""
        return (
            schedule.how_many(self.config.dense_first_steps, step),
            schedule.how_many(self.config.dense_last_steps, step),
        )

    def count(self, current: Pass, was_skipped: bool) -> None:
        """A step counts as cached only if no pass of it ran the blocks."""
        assert current.step is not None
        moment, records = (current.window, current.step.number), current.generation.state(CacheState).records
        if not was_skipped:
            records[StepCache] = moment
        current.generation.engine.mark_cached(records.get(StepCache) != moment)

    def _obstacle(self, pipeline: object, model: Any) -> str | None:
        if upstream.has_cache_dit(pipeline) or upstream.has_cache_dit(model) or _has_diffusers_cache(model):
            return f"{type(model).__name__} {_TAKEN}"
        if block_stack.find(model, self.patched.family, self.after_first) is None:
            return f"the step cache does not support {type(model).__name__}, which is no plain stack of blocks"
        return None

    def _stand_back(self, current: Pass, reason: str) -> None:
        generation = current.generation
        (generation.note if self.cache.from_preset else generation.cannot)(f"steps were not cached: {reason}")


def branch_of(current: Pass) -> Hashable:
    """Passes share what is kept only if they are of one guidance branch and one size."""
    return current.branch, tuple((name, x.shape, x.dtype) for name, x in current.inputs.items() if x.ndim > 1)


def _has_diffusers_cache(model: torch.nn.Module) -> bool:
    """Also one from a function such as `apply_first_block_cache`, which the model does not know of."""
    registries = filter(None, map(upstream.hooks_of, model.modules()))
    homes = {type(hook).__module__ for registry in registries for hook in registry.hooks.values()}
    return bool(getattr(model, "is_cache_enabled", False)) or any(x.endswith(("cache", "broadcast")) for x in homes)
