"""Reads the step of a forward pass from the scheduler that is driving it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mindsd_kit.patching import upstream
from mindsd_kit.sparse.schedule import Step


class Timestep(NamedTuple):
    """What a forward pass says about its time."""

    value: float | None
    is_comparable: bool  # whether the value is in the scheduler's units
    per_token: bool

    @classmethod
    def read(cls, argument: torch.Tensor | None, convert: Callable[[float], float] | None) -> "Timestep":
        # With a timestep per token, conditioning tokens have lower ones.
        value = None if argument is None or argument.is_meta else (convert or float)(float(argument.max()))
        return cls(value, convert is not None, argument is not None and argument.ndim > 1)


class Clock:
    """Follows one generation.

    Args:
        may_join_late: the patch is on a bare model, so another model may have run the first steps.
    """

    def __init__(self, may_join_late: bool) -> None:
        self.step: Step | None = None
        self.index: int | None = None  # timesteps since the schedule began
        self._may_join_late = may_join_late
        self._schedule: object = None  # the scheduler's tensor, which is a new one each time it is set
        self._timesteps: list[float] = []
        self._first = self._position = 0
        self._timestep: float | None = None
        self._direction = 0.0

    def tick(self, pipeline: object, scheduler: Any, timestep: Timestep) -> bool:
        """Call before each forward pass. Returns whether the schedule has started over."""
        schedule = getattr(scheduler, "timesteps", None)
        is_same = schedule is not None and schedule is self._schedule
        timesteps = self._timesteps if is_same else _timesteps_in_use(scheduler)
        is_comparable = timestep.is_comparable or not hasattr(
            scheduler, "step_index"
        )  # DDIM has nothing else to go by.
        position = _find(scheduler, timesteps, timestep.value if is_comparable else None, timestep.per_token)
        turned = self._turns_round(timestep.value)
        if position is None:
            self.step = self.index = None
            return turned and self._schedule is None

        restarted = self._schedule is not None and (not is_same or position < self._position)
        if restarted or self._schedule is None:
            self._schedule, self._timesteps, self._first = schedule, timesteps, position
            if self._may_join_late and (planned := upstream.timesteps_planned(pipeline)):
                self._first = min(position, max(len(timesteps) - planned, 0))
        self._position, self.index = position, position - self._first
        remaining = timesteps[self._first :]
        remaining = remaining[: max(upstream.timesteps_run(pipeline, len(remaining)), self.index + 1)]
        if hasattr(scheduler, "step_index"):
            order = getattr(scheduler, "order", 1)  # A second-order step evaluates the model twice.
            self.step = Step(self.index // order, math.ceil(len(remaining) / order))
        else:  # PNDM repeats a timestep.
            self.step = Step(len(set(remaining[: self.index])), len(set(remaining)))
        return restarted

    def _turns_round(self, timestep: float | None) -> bool:
        """With no schedule to follow, it starts over where time changes direction. Mochi's runs upwards."""
        change = 0 if self._timestep is None or timestep is None else timestep - self._timestep
        turned = change * self._direction < 0
        self._timestep, self._direction = timestep, 0 if turned else change or self._direction
        return turned


def _timesteps_in_use(scheduler: Any) -> list[float]:
    """A scheduler that was never set still lists its training timesteps, and any timestep is among those."""
    timesteps = getattr(scheduler, "timesteps", None)
    if timesteps is None:
        return []
    trained = getattr(getattr(scheduler, "config", None), "num_train_timesteps", None)
    if len(timesteps) == trained and getattr(scheduler, "num_inference_steps", None) is None:
        return []
    return timesteps.tolist() if hasattr(timesteps, "tolist") else list(timesteps)


def _find(scheduler: Any, timesteps: list[float], timestep: float | None, per_token: bool) -> int | None:
    """Where the pass is in the schedule. None if something else is driving the model."""
    if not timesteps:
        return None
    position = getattr(scheduler, "step_index", None)
    if position is None:
        position = getattr(scheduler, "begin_index", None)
    if position is None and timestep is not None:
        position = min(range(len(timesteps)), key=lambda i: abs(timesteps[i] - timestep))
        if per_token and hasattr(scheduler, "step_index") and not _is_at(timesteps, position, timestep):
            position = 0  # No step has been taken, and the lowered timestep says nothing.
    if position is None and hasattr(scheduler, "step_index"):
        position = 0
    if position is None or position >= len(timesteps):
        return None
    if timestep is None:
        return position
    is_lowered = per_token and timestep < timesteps[position]  # Conditioning may do that to every token.
    return position if is_lowered or _is_at(timesteps, position, timestep) else None


def _is_at(timesteps: list[float], position: int, timestep: float) -> bool:
    """Models may get the timestep in bfloat16 or as an integer."""
    return math.isclose(timesteps[position], timestep, rel_tol=0.01, abs_tol=1 if max(timesteps) > 1 else 0.001)
