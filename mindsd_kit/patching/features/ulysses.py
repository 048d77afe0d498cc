"""The `ulysses` key: each rank has a share of the tokens, and in self-attention a share of the heads."""

from collections.abc import Callable
from typing import Any

from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.models import find_modules
from mindsd_kit.parallel import checks, groups, splitting
from mindsd_kit.parallel.exchange import Exchange
from mindsd_kit.parallel.plans import plan_of
from mindsd_kit.patching import upstream, versions
from mindsd_kit.patching.companions import check_companions
from mindsd_kit.patching.context import Pass, State
from mindsd_kit.patching.patched_model import Feature, PatchedModel

_WHOLE = "every rank ran whole passes, because {}"


class _Checked(State):
    """The user may have changed the model since the last generation, so each one checks it again."""

    is_done = False


class Ulysses(Feature):
    @classmethod
    def wanted(cls, config: Config) -> bool:
        return config.ulysses > 1

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        family, cache = self.patched.family, self.config.cache
        if (plan := plan_of(model, family, upstream.split_plan(model))) is None:
            raise checks.unsplittable(type(model).__name__)
        self._plan = plan
        for heads, _ in filter(None, map(family.head_shape, find_modules(model, family.self_attention))):
            checks.check_heads(heads, self.config.ulysses)
        if plan.needs_last_block and cache is not None and cache.method == "first_block":
            raise ConfigError(f"ulysses: a split {type(model).__name__} has no first_block cache; use method: replay")
        check_companions("ulysses", target, model)
        checks.check_processes(self.config)
        versions.require_ulysses()

    def install(self, model: Any) -> None:
        group = groups.peers_of(self.config).sequence
        assert group is not None
        self._exchange = self.patched.exchange = Exchange(group, text_is_first=self.patched.family.text != "last")
        try:
            splitting.install(model, self._plan, self._exchange)
        except (AttributeError, IndexError) as error:
            raise ConfigError(f"ulysses: {type(model).__name__} is not built as expected ({error}); write 1") from None

    def remove(self, model: Any) -> None:
        splitting.remove(model)
        self.patched.exchange = None

    def begin_pass(self, current: Pass) -> None:
        if current.traced:
            current.generation.cannot(_WHOLE.format("the model is called from inside a compiled graph"))
        elif not (checked := current.generation.state(_Checked, self)).is_done:
            check_companions("ulysses", current.pipeline, current.model)
            checks.check_inputs("ulysses", current.generation.ranks, current.inputs)
            if not splitting.is_in_place(current.model, self._plan):
                splitting.remove(current.model)
                splitting.install(current.model, self._plan, self._exchange)
            checked.is_done = True

    def around(self, current: Pass, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        exchange, names = self._exchange, self.patched.forward_parameters
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        if obstacle := next((name for name in self._plan.unless if arguments.get(name)), None):
            current.generation.cannot(_WHOLE.format(f"{obstacle} cannot be split"))
            return call(*args, **kwargs)
        exchange.visual_tokens, exchange.text_tokens = sum(span.length for span in current.spans or ()), 0
        exchange.is_active = True
        try:
            args, kwargs = exchange.on_arguments(self._plan.inputs.get("", {}), names, args, kwargs)
            return call(*args, **kwargs)
        finally:
            exchange.is_active = False
