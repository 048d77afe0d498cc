"""The `guidance_parallel` key: the two passes of classifier-free guidance run side by side, on two groups of ranks.

The pipeline still makes one call after the other, and every call returns its real result. During a step's first call,
the second group runs the second call ahead of time, on predicted arguments. That result is used only if the call then
comes as predicted. Otherwise, and in the first step, both groups compute it.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mindsd_kit.cache.tensors import map_tensors, tensors_in
from mindsd_kit.config import Config
from mindsd_kit.parallel import checks, groups, lookahead
from mindsd_kit.parallel.lookahead import Arguments, Pattern
from mindsd_kit.patching import context, upstream
from mindsd_kit.patching.companions import check_companions
from mindsd_kit.patching.context import Pass, State
from mindsd_kit.patching.patched_model import Feature, PatchedModel

Call = Callable[..., Any]
_KEY = "guidance_parallel"
_NOT_PARALLEL = "guidance was not run in parallel {}"
_ONE_PASS = _NOT_PARALLEL.format("in steps that call the model only once")
_CHANGED = _NOT_PARALLEL.format("in steps whose second call of the model could not be predicted")


class _Expected(NamedTuple):
    """What an earlier step has shown about a second call."""

    pattern: Pattern
    second: Pass
    is_trusted: bool  # After a wrong prediction, one has to come true before work is spent on the next.


@dataclass
class _First:
    """A first call, which waits for its second."""

    current: Pass
    arguments: Arguments
    prediction: Arguments | None
    output_layout: Any
    settings: list[Any]  # of the model, after the call
    is_pure: bool  # It takes and returns plain data, and has left its arguments alone.
    ahead: Any  # the second call's output on the predicted arguments, or None


class _Lookahead(State):
    """All denoisers share it, so that a second expert starts with what the first has learned."""

    def __init__(self) -> None:
        self.checked: set[Feature] = set()
        self.expected: dict[int, _Expected] = {}  # by the first call's turn, since a step may have several pairs
        self.first: _First | None = None

    def release(self) -> None:
        self.expected, self.first = {}, None


class GuidanceParallel(Feature):
    @classmethod
    def wanted(cls, config: Config) -> bool:
        return config.guidance_parallel

    def check(self, target: object, model: Any, present: PatchedModel | None) -> None:
        check_companions(_KEY, target, model)
        checks.check_processes(self.config)

    def install(self, model: Any) -> None:
        pair = groups.peers_of(self.config).guidance
        assert pair is not None
        self._pair = pair

    def begin_pass(self, current: Pass) -> None:
        generation, state = current.generation, current.generation.state(_Lookahead)
        if current.traced:
            generation.cannot(_NOT_PARALLEL.format("because the model is called from inside a compiled graph"))
        elif self not in state.checked:  # The user may have changed the model since the last generation.
            generation.ranks = generation.ranks._replace(guidance=self._pair)
            check_companions(_KEY, current.pipeline, current.model)
            checks.check_inputs(_KEY, generation.ranks, current.inputs)
            state.checked.add(self)

    def around(self, current: Pass, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            current.generation.cannot(_NOT_PARALLEL.format("because gradients are on"))
            with self._counted_once(current):
                return call(*args, **kwargs)
        state = current.generation.state(_Lookahead)
        arguments: Arguments = dict([*enumerate(args), *kwargs.items()])
        first, state.first = state.first, None
        if first is not None and _is_pair(first.current, current):
            return self._second(current, call, arguments, first, state)
        if first is not None and first.current.turn == 0:
            current.generation.note(_ONE_PASS)
        if first is not None:
            state.expected.pop(first.current.turn, None)
        return self._first(current, call, arguments, state)

    def _first(self, current: Pass, call: Call, arguments: Arguments, state: _Lookahead) -> Any:
        kept, expected = lookahead.copied(arguments), state.expected.get(current.turn)
        prediction = None if expected is None else expected.pattern.predict(kept)
        if expected is not None and expected.is_trusted and prediction is not None:
            own = _run(call, arguments) if self._pair.rank == 0 else _run_ahead(current, expected, call, prediction)
            output, ahead = self._exchange(own)
        else:
            output, ahead = self._run_on_both(current, call, arguments), None
        is_pure = lookahead.is_plain(output) and lookahead.same(kept, arguments)
        settings = upstream.module_settings(current.model)
        state.first = _First(current, kept, prediction, lookahead.layout(output), settings, is_pure, ahead)
        return output

    def _second(self, current: Pass, call: Call, arguments: Arguments, first: _First, state: _Lookahead) -> Any:
        ranks, turn = current.generation.ranks, first.current.turn
        expected = state.expected.pop(turn, None)
        # A guider or a loop may change hooks, processors or LoRAs between the calls, which no argument shows.
        is_pure = first.is_pure and first.settings == upstream.module_settings(current.model)
        is_expected = expected is not None and expected.second.spans == current.spans
        came_true = all(ranks.gather_objects(is_pure and is_expected and lookahead.same(first.prediction, arguments)))
        if came_true and first.ahead is not None:
            output = first.ahead
        else:
            kept = lookahead.copied(arguments)
            output = self._run_on_both(current, call, arguments)
            is_pure = is_pure and lookahead.same(kept, arguments) and lookahead.layout(output) == first.output_layout
            is_trusted, expected = came_true or expected is None, None
            if all(ranks.gather_objects(is_pure)):
                expected = _Expected(Pattern.learn(first.arguments, kept), current, is_trusted)
            if expected is None or not is_trusted:
                current.generation.note(_CHANGED)
        # Nothing tells that a user's loop is over, and the VAE needs the memory.
        if expected is not None and (current.step is None or current.step.number + 1 < current.step.total):
            state.expected[turn] = expected
        return output

    def _run_on_both(self, current: Pass, call: Call, arguments: Arguments) -> Any:
        """Both groups go on with the result of one, so that rounding cannot make them drift apart."""
        with self._counted_once(current):
            return self._exchange(_run(call, arguments))[current.turn % 2]

    def _counted_once(self, current: Pass) -> contextlib.AbstractContextManager[None]:
        is_ours = current.turn % 2 == self._pair.rank
        return contextlib.nullcontext() if is_ours else current.generation.engine.uncounted()

    def _exchange(self, own: Any) -> list[Any]:
        """Each group's output."""
        parts: list[list[torch.Tensor]] = [self._pair.gather(x) for x in tensors_in(own)]
        return [_filled(own, [pair[group] for pair in parts]) for group in (0, 1)]


def _is_pair(first: Pass, second: Pass) -> bool:
    is_next = first.turn % 2 == 0 and second.turn == first.turn + 1
    return is_next and first.owner is second.owner and first.index == second.index


def _filled(output: Any, tensors: list[torch.Tensor]) -> Any:
    return map_tensors(lambda _: tensors.pop(0), output)


def _run(call: Call, arguments: Arguments) -> Any:
    args = [value for name, value in arguments.items() if isinstance(name, int)]
    return call(*args, **{name: value for name, value in arguments.items() if isinstance(name, str)})


def _run_ahead(first: Pass, expected: _Expected, call: Call, arguments: Arguments) -> Any:
    """As the second pass, so that whatever keeps state for each branch finds the right one."""
    earlier, options = expected.second, context.get().branch_options
    tensors = {name: x for name, x in arguments.items() if isinstance(name, str) and isinstance(x, torch.Tensor)}
    inputs = {**earlier.inputs, **tensors}
    second = first._replace(turn=earlier.turn, branch=earlier.branch, spans=earlier.spans, inputs=inputs)
    named = contextlib.nullcontext() if options is None else first.model.cache_context(second.branch.name, **options)
    with named, context.using(current=second):
        return _run(call, arguments)
