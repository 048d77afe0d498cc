"""Takes the scheduler back over a gap of forecast steps, once the step after it has been computed."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mindsd_kit.cache.forecast import Forecast, Moment
from mindsd_kit.cache.hook import Arguments
from mindsd_kit.cache.tensors import tensors_in


class _Source(NamedTuple):
    """Of random numbers."""

    get_state: Callable[[], torch.Tensor]
    set_state: Callable[[torch.Tensor], object]


class _Step(NamedTuple):
    """A step of the gap. It holds no latents, so a long gap takes no more memory than a short one."""

    moment: Moment
    arguments: Arguments
    dtypes: tuple[torch.dtype, torch.dtype]  # of the model's output and of the latents
    links: dict[str, int]  # arguments that are results of the step before, as with CogVideoX's DPM-Solver
    drawn_from: list[tuple[_Source, torch.Tensor]]


class Replayed(NamedTuple):
    arguments: Arguments  # for the step after the gap, with the corrected latents
    is_edited: torch.Tensor  # the values that something else has changed between steps, which stay as they were


class Gap:
    """The skipped steps since the last computed one. It never reads from the device."""

    def __init__(self, scheduler: Any, step: Callable[[Arguments], Any], latents: torch.Tensor) -> None:
        self._scheduler, self._step = scheduler, step
        self._state = {name: _saved(x, latents) for name, x in vars(scheduler).items()}
        self._start = self._latents = latents.clone()
        self._is_edited = torch.zeros_like(latents, dtype=torch.bool)
        self._results: list[torch.Tensor] = []
        self._steps: list[_Step] = []
        self._left = dict(vars(scheduler))  # as the last step has left it
        self._is_intact = True

    def __len__(self) -> int:
        return len(self._steps)

    def take(self, moment: Moment, arguments: Arguments) -> Any:
        """Runs a forecast step, and notes what it takes to run it again."""
        output, latents, links = next(iter(arguments)), arguments["sample"], self._follow(arguments)
        states = [(source, source.get_state()) for source in _sources(arguments.get("generator"), latents.device)]
        result = self._step(arguments)
        drawn_from = [(source, state) for source, state in states if not torch.equal(source.get_state(), state)]
        others = {**arguments, **dict.fromkeys([output, "sample", *links])}
        self._steps.append(_Step(moment, others, (arguments[output].dtype, latents.dtype), links, drawn_from))
        self._results, self._left = tensors_in(result), dict(vars(self._scheduler))
        self._latents = self._results[0].clone()  # A callback may edit it in place.
        return result

    def replay(self, forecast: Forecast, arguments: Arguments) -> Replayed:
        """Leaves the scheduler ready for the step after the gap, whose `arguments` these are."""
        links, state = {"sample": 0, **self._follow(arguments)}, vars(self._scheduler)
        if not self._is_intact:
            return Replayed(arguments, self._is_edited.fill_(True))
        state.clear()
        state.update(self._state)
        results, self._state, self._results = [self._start], {}, []
        for moment, others, dtypes, earlier, drawn_from in self._steps:
            latents = results[0].to(dtypes[1])
            given = {next(iter(others)): forecast.at(moment, latents).to(dtypes[0]), "sample": latents}
            with _rewound(drawn_from):
                results = tensors_in(self._step({**others, **given, **{k: results[i] for k, i in earlier.items()}}))
        state.update({name: self._unless_edited(x, self._left.get(name)) for name, x in state.items()})
        corrected = {name: self._unless_edited(results[i], arguments[name]) for name, i in links.items()}
        return Replayed({**arguments, **corrected}, self._is_edited)

    def _follow(self, arguments: Arguments) -> dict[str, int]:
        """Notes where the latents are not those that the last step returned. Returns the links to its results."""
        latents, state = arguments["sample"], vars(self._scheduler)
        # Going back would undo what a callback has set on the scheduler.
        self._is_intact &= state.keys() == self._left.keys() and all(state[key] is x for key, x in self._left.items())
        casts = {latents.dtype, torch.bfloat16, torch.float16}  # A cast is no edit.
        returned = self._latents.to(latents.device)
        differs = [latents != returned.to(dtype) for dtype in casts]
        self._is_edited |= torch.stack(differs).all(dim=0)
        found = {name: i for name, x in arguments.items() for i, result in enumerate(self._results) if x is result}
        return {name: i for name, i in found.items() if name != "sample"}

    def _unless_edited(self, new: Any, old: Any) -> Any:
        """Schedulers treat each value by itself, so an inpainted region is replayed although the rest is not."""
        if type(new) is list and type(old) is list and len(new) == len(old):
            return list(map(self._unless_edited, new, old))
        if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and old.shape == self._is_edited.shape:
            return torch.where(self._is_edited, old, new.to(old))
        return new


def _saved(x: Any, latents: torch.Tensor) -> Any:
    """Schedulers replace most of their tensors, but append to their history, and PNDM adds to one in place."""
    if isinstance(x, torch.Tensor) and x.shape == latents.shape:
        return x.clone()
    return copy.copy(x) if type(x) in (list, dict, set, deque) else x


def _sources(generator: Any, device: torch.device) -> list[_Source]:
    """All that a step could draw its noise from. Their states are on the host."""
    given = generator if isinstance(generator, list | tuple) else [] if generator is None else [generator]
    sources = [_Source(each.get_state, each.set_state) for each in (*given, torch.default_generator)]
    if device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        sources.append(_Source(lambda: module.get_rng_state(device), lambda x: module.set_rng_state(x, device)))
    return sources


@contextlib.contextmanager
def _rewound(states: list[tuple[_Source, torch.Tensor]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for source, state in states:
            stack.callback(source.set_state, source.get_state())
            source.set_state(state)
        yield
