"""What one call of `patch` keeps: its config, its models, and each thread's generation."""

import copy
import dataclasses
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.patching import running
from mindsd_kit.patching.passes import Generation, Pass
from mindsd_kit.patching.steps import Clock
from mindsd_kit.sparse import schedule
from mindsd_kit.sparse.engine import SparseCall
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.schedule import Step

if TYPE_CHECKING:
    from mindsd_kit.patching.patched_model import PatchedModel

_SHARED = "a later patch() has replaced this one on {}, so its config ran"
_NO_PIPELINE = object()


class _OfThread(threading.local):
    latest: Generation | None = None
    loop: Generation | None = None  # of passes that no pipeline's call is around
    by_hand: Generation | None = None  # after set_step


class Patch:
    """It holds no model, so a dropped pipeline is freed while its handle lives.

    Args:
        pipeline: None for a bare model. A loop of the user's own is taken to be driven by its scheduler.
    """

    def __init__(self, config: Config, pipeline: object | None) -> None:
        self.config = config
        self.listener: Callable[[SparseCall], None] | None = None
        self.activity: Counter[Hashable] = Counter()  # of all generations; see Engine
        self.patched_models: dict[str, PatchedModel] = {}
        self.models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # all that it has ever been on
        self.left_alone: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # the other components at that time
        self.is_bare = pipeline is None
        self._pipeline = None if pipeline is None else weakref.ref(pipeline)
        self._scheduler = getattr(pipeline, "scheduler", None)
        self._thread = _OfThread()
        self._latest: Generation | None = None
        self._by_hand: Generation | None = None
        self._of_main_thread: Generation | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        """A copied model is patched in the same way, and shares nothing with the original."""
        twin = memo[id(self)] = Patch(self.config, memo.get(id(self.pipeline)))
        twin.is_bare, twin._scheduler = self.is_bare, copy.deepcopy(self._scheduler, memo)
        if twin.pipeline is not None:
            twin.left_alone.update(copy.deepcopy(list(self.left_alone), memo))
        return twin

    @property
    def pipeline(self) -> Any:
        return self._pipeline and self._pipeline()

    @property
    def generation(self) -> Generation:
        """This thread's latest, or else the latest of any."""
        if self._latest is None:
            self._latest = Generation(self.config, Clock(self.is_bare))
        return self._thread.latest or self._latest

    @property
    def step(self) -> Step | None:
        return self.generation.engine.step

    def pass_of(self, patched: "PatchedModel") -> Pass | None:
        generation = self._thread.latest
        return None if generation is None else generation.passes.get(patched)

    def report(self) -> Report:
        generation = self.generation
        if threading.current_thread() is threading.main_thread():  # It may have warmed up, and left the rest to others.
            generation = self._of_main_thread or generation
        report = generation.engine.report()
        for patched in self.patched_models.values():
            for feature in patched.features:
                report = feature.report(generation, report)
        return dataclasses.replace(report, notes=tuple(dict.fromkeys(report.notes)))

    def set_step(self, i: int, total: int) -> None:
        step, generation = schedule.read_step(i, total), self._thread.by_hand
        if generation is None or schedule.starts_over(generation.engine.step, step):
            generation = self._thread.by_hand = self._begin(after=generation)
        self._by_hand, generation.caller = generation, None
        generation.engine.step = generation.clock.step = step
        generation.clock.index = step.number

    def locate(self, model: str, *reading: Any) -> tuple[Generation, Any, Any]:
        """A coming pass's generation, pipeline and scheduler. The generation's clock gets the `reading`."""
        pipeline, run = running.find()
        scheduler = getattr(pipeline, "scheduler", None)
        generation = self._stepped_by_hand(run)
        if generation is None and run is not None:
            generation = self.generation_of(run)
            if generation.clock.tick(pipeline, scheduler, *reading):
                generation.next_window()
        elif generation is None:
            self._scheduler = getattr(self.pipeline, "scheduler", self._scheduler)  # Users replace schedulers.
            scheduler = self._scheduler if scheduler is None else scheduler
            pipeline = pipeline if self.pipeline is None else self.pipeline
            generation = self._follow_loop(pipeline, scheduler, *reading)
        if (displaced := patch_of(pipeline)) not in (None, self):
            generation.note(_SHARED.format(model))
            displaced._show(generation)
        self._thread.latest = generation
        generation.engine.listener, generation.engine.activity = self.listener, self.activity
        return generation, pipeline, scheduler

    def generation_of(self, run: running.Run) -> Generation:
        if self not in run.generations:
            loop, self._thread.loop = self._thread.loop, None
            run.generations[self] = self._begin(after=loop)
            run.generations[self].is_a_call = True
        return run.generations[self]

    def end_loops(self) -> None:
        """Nothing but the next generation, or this, tells that a user's loop is over."""
        for generation in (self._thread.loop, self._thread.by_hand):
            if generation is not None:
                generation.end()
        self._thread.loop = self._thread.by_hand = self._by_hand = None

    def _stepped_by_hand(self, run: running.Run | None) -> Generation | None:
        """A step that the user has set holds in a pipeline only for the call of this thread that first meets it."""
        generation = self._thread.by_hand or (self._by_hand if run is None else None)
        if generation is None:
            return None
        caller = _NO_PIPELINE if run is None else run.token
        if run is not None and generation.caller not in (None, caller):
            generation.end()
            self._thread.by_hand, self._by_hand = None, None if self._by_hand is generation else self._by_hand
            return None
        generation.caller = caller
        return generation

    def _follow_loop(self, *reading: Any) -> Generation:
        generation = self._thread.loop
        if generation is not None:
            knew_step = generation.clock.step is not None
            if not generation.clock.tick(*reading) and knew_step == (generation.clock.step is not None):
                return generation
        generation = self._thread.loop = self._begin(after=generation)
        generation.clock.tick(*reading)
        return generation

    def _begin(self, after: Generation | None) -> Generation:
        if after is not None:
            after.end()
        generation = Generation(self.config, Clock(self.is_bare))
        self._show(generation)
        return generation

    def _show(self, generation: Generation) -> None:
        self._latest = self._thread.latest = generation
        is_main, theirs = threading.current_thread() is threading.main_thread(), self._of_main_thread
        if is_main or theirs is None or theirs.has_ended:
            self._of_main_thread = generation


def patch_of(pipeline: object) -> Any:
    """The Patch that was made for this very pipeline, or None."""
    return getattr(pipeline, "__dict__", {}).get("_mindsd_patch")
