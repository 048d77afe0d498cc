"""The `guidance_parallel` key: the conditional and the unconditional pass run side by side, on two groups of ranks.

The pipeline still calls one after the other. A rank skips the pass that is not its own, and the first result is a
placeholder until the second call fills it in. So the pipeline must not touch the first before the second is back.
"""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ConfigError
from mindsd_kit.parallel import agreement, groups
from mindsd_kit.patching import ulysses
from mindsd_kit.patching.features.feature import Feature
from mindsd_kit.patching.passes import Generation, Pass
from mindsd_kit.patching.patched_model import PatchedModel
from mindsd_kit.sparse.report import Report, combine_ranks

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


def check_pipeline(class_name: str) -> None:
    if class_name not in PIPELINES:
        raise ConfigError(
            f"guidance_parallel: the loop of {class_name} has not been tested with it; write false. "
            f"These have: {', '.join(PIPELINES)}"
        )


def turn_of(current: Pass) -> int | None:
    """The rank of each pair that runs this pass, or None if both do. It is kept, since replay repeats a pass later."""
    return current.generation.memory.get(_turn_key(current))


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
        agreement.check_companions(_KEY, target, model)
        ulysses.check_processes(self.config.ulysses, guidance_parallel=True)

    def install(self, model: Any) -> None:
        pair = groups.peers(self.config.ulysses, guidance_parallel=True).pair
        assert pair is not None
        self._pair = self.patched.pair = pair

    def begin_pass(self, current: Pass) -> None:
        generation, branches_of = current.generation, PIPELINES.get(_loop_name(current.pipeline))
        if not current.traced and self not in generation.records:
            agreement.check_companions(_KEY, current.pipeline, current.model)
            sequence = [self.patched.exchange.group] if self.patched.exchange else []
            agreement.check_inputs(_KEY, [*sequence, self._pair], current.inputs)
            generation.records[self] = None
        if current.traced or not generation.is_a_call or branches_of is None or current.step is None:
            generation.cannot("guidance was not run in parallel: that has not been tested with this caller")
        elif current.branch.name in (branches := branches_of(current.pipeline) or ()):
            generation.memory[_turn_key(current)] = branches.index(current.branch.name)
        else:
            generation.note("steps without two guidance branches ran on both groups of ranks alike")

    def around(self, current: Pass, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (turn := turn_of(current)) is None:
            return call(*args, **kwargs)
        memory, own = current.generation.memory, call(*args, **kwargs)[0] if turn == self._pair.rank else None
        if turn == 0:
            memory[self] = current.inputs["hidden_states"].new_empty(0) if own is None else own
            return (memory[self],)
        first = memory.pop(self)
        first.data, second = self._pair.gather(first if own is None else own)
        current.generation.records.setdefault(GuidanceParallel, None)
        return (second,)

    def end_pass(self, current: Pass) -> None:
        generation = current.generation
        if GuidanceParallel in generation.records and self not in generation.memory:
            generation.records[GuidanceParallel] = self._pair.gather_objects(generation.engine.report())

    def report(self, generation: Generation, report: Report) -> Report:
        """Each group made other calls, so theirs add up."""
        if not (halves := generation.records.get(GuidanceParallel)):
            return report
        both, computed = combine_ranks(halves), {step for half in halves for step in half.computed_steps}
        notes = (note for note in (*report.notes, *both.notes) if not note.startswith("covers "))
        return dataclasses.replace(
            both,
            sparse_calls=sum(half.sparse_calls for half in halves),
            dense_calls=dict(sum((Counter(half.dense_calls) for half in halves), Counter())),
            computed_steps=tuple(sorted(computed)),
            cached_steps=tuple(step for step in both.cached_steps if step not in computed),
            notes=(*notes, f"covers {2 * self.config.ulysses} ranks"),
        )
