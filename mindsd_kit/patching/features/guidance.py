"""The `guidance_parallel` key: the conditional and the unconditional pass run side by side, on two groups of ranks.

The pipeline still calls one after the other. A rank skips the pass that is not its own, and the first result is a
placeholder until the second call fills it in. So the pipeline must not touch the first before the second is back.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.parallel import checks, groups
from mindsd_kit.patching.companions import check_companions
from mindsd_kit.patching.context import Pass, State
from mindsd_kit.patching.patched_model import Feature, PatchedModel

_KEY = "guidance_parallel"
_Branches = tuple[str, str] | None  # their names, if this step has two


def _wan(pipeline: Any) -> _Branches:
    return ("cond", "uncond") if pipeline.do_classifier_free_guidance else None


def _guider(pipeline: Any) -> _Branches:
    is_plain = type(pipeline.guider).__name__ == "ClassifierFreeGuidance" and pipeline.guider.num_conditions == 2
    return ("pred_cond", "pred_uncond") if is_plain else None


# Each is tested against one process.
PIPELINES: dict[str, Callable[[Any], _Branches]] = {
    "WanPipeline": _wan,
    "WanImageToVideoPipeline": _wan,
    "WanVACEPipeline": _wan,
    "HunyuanVideo15Pipeline": _guider,
}


class _Turns(State):
    def __init__(self) -> None:
        self.checked: set[Feature] = set()
        self.turns: dict[Hashable, int] = {}
        self.first: Any = None

    def release(self) -> None:
        self.turns, self.first = {}, None


def check_pipeline(class_name: str) -> None:
    if class_name not in PIPELINES:
        raise ConfigError(
            f"guidance_parallel: the loop of {class_name} has not been tested with it; write false. "
            f"These have: {', '.join(PIPELINES)}"
        )


def turn_of(current: Pass) -> int | None:
    """The rank of each pair that runs this pass, or None if both do. It is kept, since replay repeats a pass later."""
    return current.generation.state(_Turns).turns.get(_turn_key(current))


def _turn_key(current: Pass) -> Hashable:
    return "turn", current.index, current.branch


def _loop_name(pipeline: object) -> str:
    """The class whose `__call__` runs, behind any decorators. A subclass with a loop of its own has its own name."""
    call = inspect.unwrap(type(pipeline).__call__)
    name = getattr(call, "__qualname__", "").removesuffix(".__call__")
    is_stock = getattr(call, "__module__", "").startswith("diffusers.")
    return name if is_stock else f"{getattr(call, '__module__', 'your')}'s {type(pipeline).__name__}"


class GuidanceParallel(Feature):
    @classmethod
    def wanted(cls, config: Config) -> bool:
        return config.guidance_parallel

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        if isinstance(target, torch.nn.Module):
            raise ConfigError("guidance_parallel: a bare model has no guidance; patch its pipeline, or write false")
        check_pipeline(_loop_name(target))
        check_companions(_KEY, target, model)
        checks.check_processes(self.config.ulysses, guidance_parallel=True)

    def install(self, model: Any) -> None:
        pair = groups.peers(self.config.ulysses, guidance_parallel=True).guidance
        assert pair is not None
        self._pair = self.patched.pair = pair

    def begin_pass(self, current: Pass) -> None:
        generation, branches_of = current.generation, PIPELINES.get(_loop_name(current.pipeline))
        if not current.traced and self not in generation.state(_Turns).checked:
            check_companions(_KEY, current.pipeline, current.model)
            checks.check_inputs(_KEY, generation.ranks._replace(guidance=self._pair), current.inputs)
            generation.state(_Turns).checked.add(self)
        if current.traced or generation.caller is None or branches_of is None or current.step is None:
            generation.cannot("guidance was not run in parallel: that has not been tested with this caller")
        elif current.branch.name in (branches := branches_of(current.pipeline) or ()):
            generation.state(_Turns).turns[_turn_key(current)] = branches.index(current.branch.name)
        else:
            generation.note("steps without two guidance branches ran on both groups of ranks alike")

    def around(self, current: Pass, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (turn := turn_of(current)) is None:
            return call(*args, **kwargs)
        state, own = current.generation.state(_Turns), call(*args, **kwargs)[0] if turn == self._pair.rank else None
        if turn == 0:
            state.first = current.inputs["hidden_states"].new_empty(0) if own is None else own
            return (state.first,)
        first, state.first = state.first, None
        first.data, second = self._pair.gather(first if own is None else own)
        current.generation.ranks = current.generation.ranks._replace(guidance=self._pair)
        return (second,)
