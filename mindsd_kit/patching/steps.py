"""Follows a pipeline's scheduler, to know the step and when a generation begins."""

import math
import weakref
from typing import Any

from mindsd_kit.runtime.engine import Engine
from mindsd_kit.runtime.schedule import Step


class StepTracker:
    def __init__(self, engine: Engine, pipeline: object | None) -> None:
        self._engine = engine
        self._pipeline = None if pipeline is None else weakref.ref(pipeline)
        self._scheduler: Any = getattr(pipeline, "scheduler", None)
        self._timesteps: object = None
        self._first = self._index = 0
        self._timestep = math.inf
        self.set_by_user = False

    def observe(self, timestep: float) -> None:
        """Call before each forward pass, with its timestep in the scheduler's units."""
        if self.set_by_user:
            return
        # Read anew each time, because users replace schedulers.
        self._scheduler = getattr(self._pipeline and self._pipeline(), "scheduler", self._scheduler)
        index = self._find(timestep)
        if index is None:
            if self._engine.step is not None or timestep > self._timestep:
                self._engine.begin_generation()
            self._engine.step, self._timesteps, self._timestep = None, None, timestep
            return

        # Every generation makes a new `timesteps`, also after an interrupted one.
        if self._scheduler.timesteps is not self._timesteps or index < self._index:
            self._engine.begin_generation()
            self._timesteps, self._first = self._scheduler.timesteps, index
        self._index = index
        order = getattr(self._scheduler, "order", 1)  # a second-order step evaluates the model twice
        remaining = len(self._scheduler.timesteps) - self._first
        self._engine.step = Step((index - self._first) // order, math.ceil(remaining / order))

    def _find(self, timestep: float) -> int | None:
        """Where the timestep is in the schedule. None if someone else is driving the model."""
        timesteps = getattr(self._scheduler, "timesteps", None)
        if timesteps is None or len(timesteps) == 0:
            return None
        index = getattr(self._scheduler, "step_index", None)
        if index is None:
            index = getattr(self._scheduler, "begin_index", None)
        if index is None:
            index = int((timesteps - timestep).abs().argmin())
        # Models may be given the timestep in bfloat16, or as an integer.
        agrees = index < len(timesteps) and math.isclose(timesteps[index], timestep, rel_tol=0.01, abs_tol=1)
        return index if agrees else None
