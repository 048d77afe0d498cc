"""Decides which generation a forward pass belongs to, and remembers each thread's latest for the report."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from mindsd_kit.config import Config
from mindsd_kit.patching import context
from mindsd_kit.patching.caller import find_caller
from mindsd_kit.patching.context import Generation
from mindsd_kit.patching.steps import Clock, Timestep
from mindsd_kit.sparse import schedule
from mindsd_kit.sparse.engine import SparseCall

_OWN_LOOP = object()  # The caller of a manual step that has been used outside any pipeline.
_PATCHED_CALL = object()


class Tracker:
    """The generations of one patch.

    A patched pipeline says when its call begins and ends. Nothing else does, so under an unpatched pipeline or in a
    loop of the user's own, a generation lasts until the schedule starts over or the patch is removed.

    Args:
        pipeline: None for a bare model. A loop of the user's own is taken to be driven by its scheduler.
    """

    def __init__(self, config: Config, pipeline: object | None) -> None:
        self.config, self.is_bare = config, pipeline is None
        self.listener: Callable[[SparseCall], None] | None = None
        self.activity: Counter[Hashable] = Counter()  # of all generations; see Engine
        self._pipeline = None if pipeline is None else weakref.ref(pipeline)
        self._scheduler = getattr(pipeline, "scheduler", None)
        self._latest = Generation(config, Clock(self.is_bare))
        self._latest.end()
        self._by_thread: weakref.WeakKeyDictionary[threading.Thread, Generation] = weakref.WeakKeyDictionary()

    @property
    def pipeline(self) -> Any:
        return self._pipeline and self._pipeline()

    @property
    def generation(self) -> Generation:
        """This thread's latest, or else the latest of any."""
        return self._by_thread.get(threading.current_thread(), self._latest)

    def begin(self) -> Generation:
        self.end_loop()
        generation = Generation(self.config, Clock(self.is_bare))
        self._show(generation)
        return generation

    def end_loop(self) -> None:
        """End this thread's generation, unless a patched pipeline's call is going to."""
        if (generation := self._open_generation()) and generation not in context.get().generations.values():
            generation.end()

    def set_step(self, i: int, total: int) -> None:
        step, generation = schedule.read_step(i, total), self._open_generation()
        if generation is None or not generation.is_manual or schedule.starts_over(generation.engine.step, step):
            generation = self.begin()
        generation.is_manual, generation.caller = True, None
        generation.engine.step = generation.clock.step = step
        generation.clock.index = step.number

    def locate(self, model: str, timestep: Timestep) -> tuple[Generation, Any, Any]:
        """The generation, pipeline and scheduler of a pass that is about to run."""
        (pipeline, is_pipeline), running = find_caller(), context.get()
        scheduler = getattr(pipeline, "scheduler", None)
        is_announced = is_pipeline and pipeline is running.pipeline
        # Each call of a pipeline sets its scheduler's timesteps anew, which tells an unpatched one's calls apart.
        caller = getattr(scheduler, "timesteps", None) if is_pipeline else None
        generation = self._manual_generation(running.generations if is_announced else caller)
        if generation is None and is_announced:
            generation = self._join(running.generations, model)
            if generation.clock.tick(pipeline, scheduler, timestep):
                generation.next_window()
        elif generation is None:
            if not is_pipeline:
                self._scheduler = getattr(self.pipeline, "scheduler", self._scheduler)  # Users replace schedulers.
                scheduler = self._scheduler if scheduler is None else scheduler
                pipeline = pipeline if self.pipeline is None else self.pipeline
            generation = self._follow_schedule(caller, pipeline, scheduler, timestep)
        self._by_thread[threading.current_thread()] = generation
        generation.engine.listener, generation.engine.activity = self.listener, self.activity
        return generation, pipeline, scheduler

    def _open_generation(self) -> Generation | None:
        generation = self._by_thread.get(threading.current_thread())
        return None if generation is None or generation.has_ended else generation

    def _manual_generation(self, caller: object) -> Generation | None:
        """A step from `set_step` holds in any thread's own loop, but only in the first pipeline call that meets it."""
        generation = self._open_generation() or (self._latest if caller is None else None)
        if generation is None or generation.has_ended or not generation.is_manual:
            return None
        if caller is not None and generation.caller is not None and generation.caller is not caller:
            return None
        generation.caller = _OWN_LOOP if caller is None else caller
        return generation

    def _join(self, generations: dict["Tracker", Generation], model: str) -> Generation:
        """This patch's generation in a patched pipeline's call. The pipeline may carry an earlier patch."""
        if self not in generations:
            generations[self] = self.begin()
        generations[self].caller = _PATCHED_CALL
        if (earlier := next(iter(generations))) is not self:
            generations[self].note(f"a later patch() has replaced this one on {model}, so its config ran")
            earlier._show(generations[self])
        return generations[self]

    def _follow_schedule(self, caller: object, pipeline: Any, scheduler: Any, timestep: Timestep) -> Generation:
        generation = self._open_generation()
        if generation is not None and generation.caller is caller and not generation.is_manual:
            knew_step = generation.clock.step is not None
            has_restarted = generation.clock.tick(pipeline, scheduler, timestep)
            if not has_restarted and (caller is not None or knew_step == (generation.clock.step is not None)):
                return generation
        generation = self.begin()
        generation.caller = caller
        generation.clock.tick(pipeline, scheduler, timestep)
        return generation

    def _show(self, generation: Generation) -> None:
        # The main thread may only have warmed up, and left all later requests to workers.
        if (of_main_thread := self._by_thread.get(threading.main_thread())) and of_main_thread.has_ended:
            self._by_thread.pop(threading.main_thread(), None)
        self._latest = self._by_thread[threading.current_thread()] = generation
