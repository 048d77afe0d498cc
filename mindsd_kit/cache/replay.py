"""Takes the scheduler back over a gap of predicted steps, once the step after it has been computed."""

import copy
import functools
import inspect
import types
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from mindsd_kit.cache.nested import tensors_in
from mindsd_kit.cache.tape import RANDOM, Redo, Tape, untaped

NO_SCHEDULER = "the loop does not hand the model's output to its scheduler's step()"
STOCHASTIC = "the sampler draws noise"
EDITED = "the latents were changed between steps, as by inpainting or a callback"


class _Taken(NamedTuple):
    """One call of the scheduler."""

    tape: Tape
    template: dict[str, Any]
    arguments: dict[str, Any]


class Replay:
    """Follows one scheduler through one window. It never reads from the device.

    Attributes:
        edits: a flag on the device, set if some gap was left as it was because of `EDITED`.
    """

    def __init__(self, scheduler: Any, gives_up: Callable[[str], None], edits: list[torch.Tensor]) -> None:
        self._scheduler, self._gives_up, self.edits = scheduler, gives_up, edits
        self._is_possible = True
        self._tape: Tape | None = None
        self._position, self._ends_gap = 0, False
        self._own_step: dict[str, Any] | None = None
        self._gap: list[_Taken] = []
        self._state: dict[str, Any] = {}
        self._result: torch.Tensor | None = None
        self._is_edited: torch.Tensor | None = None

    def watch(self, output: Any, redo: Redo, position: int, is_computed: bool) -> Any:
        """Call with each pass's output, and give the loop what this returns."""
        if self._tape is not None and position != self._position:
            self._give_up(NO_SCHEDULER)
        if self._tape is None and self._is_possible and (self._gap or not is_computed):
            self._position, self._ends_gap = position, is_computed
            self._intercept()
        return self._tape.watch(output, redo) if self._tape is not None and self._tape.is_open else output

    def drop_gap(self) -> None:
        """Leave the steps so far as they are, and the scheduler as it was found."""
        self._release()
        for tape in filter(None, (self._tape, *(taken.tape for taken in self._gap))):
            tape.discard()
        self._tape, self._gap, self._state, self._result, self._is_edited = None, [], {}, None, None

    def _give_up(self, reason: str) -> None:
        self.drop_gap()
        self._is_possible = False
        self._gives_up(reason)

    def _intercept(self) -> None:
        """For one call only, so that nothing of ours is on the scheduler between steps."""
        scheduler = self._scheduler
        method = getattr(type(scheduler), "step", None)
        if method is None or "sample" not in inspect.signature(method).parameters:
            return self._give_up(NO_SCHEDULER)

        @functools.wraps(method)
        def step(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if owner is not scheduler or self._own_step is None:  # a copy, or a reference that outlived its step
                return method(owner, *untaped(args), **untaped(kwargs))
            self._release()
            return self._step(inspect.signature(method).bind(owner, *args, **kwargs))

        self._own_step = {name: value for name, value in vars(scheduler).items() if name == "step"}
        self._tape, scheduler.step = Tape(), types.MethodType(step, scheduler)

    def _release(self) -> None:
        if self._own_step is not None:
            vars(self._scheduler).pop("step", None)
            vars(self._scheduler).update(self._own_step)
            self._own_step = None

    def _step(self, bound: inspect.BoundArguments) -> Any:
        def run(arguments: dict[str, Any]) -> Any:
            bound.arguments.update(arguments)
            return self._scheduler.step(*bound.args[1:], **bound.kwargs)

        assert self._tape is not None
        given = dict(list(bound.arguments.items())[1:])
        template, arguments = self._tape.close(given), untaped(given)
        sample = arguments["sample"]
        if template is None or not isinstance(sample, torch.Tensor):
            self._give_up(NO_SCHEDULER)
        elif self._result is not None and self._result.shape != sample.shape:
            self._give_up(EDITED)
        if not self._is_possible:
            return run(arguments)

        if self._result is None:
            self._state = _snapshot(self._scheduler)
        else:
            differs = _differs(sample, self._result)
            self._is_edited = differs if self._is_edited is None else self._is_edited | differs
        self._gap.append(_Taken(self._tape, template, arguments))
        self._tape = None
        if self._ends_gap:
            return self._redo_gap(run)
        with _Noise() as noise:
            result = run(arguments)
        self._result = tensors_in(result)[0].clone()  # A callback may edit it in place.
        if noise.was_drawn:
            self._give_up(STOCHASTIC)
        return result

    def _redo_gap(self, run: Callable[[dict[str, Any]], Any]) -> Any:
        is_edited = self._is_edited
        assert is_edited is not None

        def unless_edited(new: Any, old: Any) -> Any:
            # Chosen on the device. With the old arguments, the scheduler arrives where it was.
            return torch.where(is_edited, old, new) if isinstance(new, torch.Tensor) and new is not old else new

        vars(self._scheduler).clear()
        vars(self._scheduler).update(self._state)
        latents = self._gap[0].arguments["sample"]
        for tape, template, arguments in self._gap:
            corrected = tape.run(template, latents.to(arguments["sample"]), arguments["sample"])
            result = run({name: unless_edited(corrected[name], old) for name, old in arguments.items()})
            latents = tensors_in(result)[0]
        self.edits[:] = [is_edited | self.edits[0] if self.edits else is_edited]
        self.drop_gap()
        return result


class _Noise(TorchFunctionMode):
    was_drawn = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.was_drawn = self.was_drawn or getattr(func, "__name__", "") in RANDOM
        return func(*args, **(kwargs or {}))


def _snapshot(scheduler: object) -> dict[str, Any]:
    """Schedulers replace their tensors, and change only the containers that hold their history."""
    changing = (list, dict, set, deque)
    return {name: copy.copy(x) if type(x) in changing else x for name, x in vars(scheduler).items()}


def _differs(sample: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Whether the scheduler gets other latents than it returned. A cast is no edit."""
    result = result.to(sample.device)
    casts = {sample.dtype, torch.bfloat16, torch.float16}
    return torch.stack([(sample != result.to(dtype)).any() for dtype in casts]).all()


def with_latents(model_input: torch.Tensor, latents: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
    """A model's input with `latents` in place of `earlier`.

    Pipelines repeat the latents for guidance and append conditions as channels or tokens, so they fill a corner. Only
    values that equal `earlier` change: a blended first frame stays, and so does an input laid out in another way.
    """
    if model_input.ndim != earlier.ndim or model_input.ndim < 2 or len(model_input) % len(earlier):
        return model_input
    if any(ours > theirs for ours, theirs in zip(earlier.shape, model_input.shape, strict=True)):
        return model_input
    changed = model_input.clone()
    corner = changed.unflatten(0, (-1, len(earlier)))[(slice(None), *map(slice, earlier.shape))]
    corner.copy_(torch.where(corner == earlier.to(corner), latents.to(corner), corner))
    return changed
