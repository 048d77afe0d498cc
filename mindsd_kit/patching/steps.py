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
        self._timestep: float | None = None
        self._direction = 0.0
        self.set_by_user = False

    @property
    def pipeline(self) -> object | None:
        return self._pipeline and self._pipeline()

    def observe(self, timestep: float, per_token: bool) -> None:
        """Call before each forward pass, with its timestep in the scheduler's units."""
        if self.set_by_user:
            return
        pipeline = self.pipeline
        self._scheduler = getattr(pipeline, "scheduler", self._scheduler)  # Users replace schedulers.
        index = self._find(timestep, per_token)
        if index is None:
            if self._turns_round(timestep) or self._engine.step is not None:
                self._engine.begin_generation()
            self._engine.step = self._timesteps = None
            return

        # Every generation makes a new `timesteps`, also after an interrupted one.
        if self._scheduler.timesteps is not self._timesteps or index < self._index:
            self._engine.begin_generation()
            self._timesteps, self._first = self._scheduler.timesteps, index
        self._index = index
        done, remaining = index - self._first, self._scheduler.timesteps[self._first :]
        if getattr(pipeline, "_denoising_end", None) is not None:  # SDXL may hand over to a refiner.
            remaining = remaining[: getattr(pipeline, "_num_timesteps", None)]
        if hasattr(self._scheduler, "step_index"):
            order = self._scheduler.order  # A second-order step evaluates the model twice.
            self._engine.step = Step(done // order, math.ceil(len(remaining) / order))
        else:  # PNDM repeats a timestep.
            self._engine.step = Step(len(remaining[:done].unique()), len(remaining.unique()))

    def _turns_round(self, timestep: float) -> bool:
        """With no schedule to follow, a generation ends where time changes direction. Mochi's runs upwards."""
        change = 0 if self._timestep is None else timestep - self._timestep
        turned = change * self._direction < 0
        self._timestep, self._direction = timestep, 0 if turned else change or self._direction
        return turned

    def _find(self, timestep: float, per_token: bool) -> int | None:
        """Where the timestep is in the schedule. None if someone else is driving the model."""
        timesteps = getattr(self._scheduler, "timesteps", None)
        if timesteps is None or len(timesteps) == 0:
            return None
        index = getattr(self._scheduler, "step_index", None)
        if index is None:
            index = getattr(self._scheduler, "begin_index", None)
        if index is None:
            index = int((timesteps - timestep).abs().argmin())
        if index >= len(timesteps):
            return None
        # Models may get the timestep in bfloat16 or as an integer, and conditioning may lower it for every token.
        expected = float(timesteps[index])
        return (
            index
            if math.isclose(expected, timestep, rel_tol=0.01, abs_tol=1) or (per_token and timestep < expected)
            else None
        )
