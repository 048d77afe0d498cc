"""The record of a forward pass, and of the generation that it belongs to."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from mindsd_kit.config import Config
from mindsd_kit.layout import Span
from mindsd_kit.patching.steps import Clock
from mindsd_kit.sparse import schedule
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.schedule import Step


class Branch(NamedTuple):
    """Which guidance pass this is. It is the same from step to step, also when another branch is skipped."""

    name: str  # as the pipeline's `cache_context` has it, or else "prompt 0", "prompt 1", … by the text's values
    repeat: int = 0  # earlier passes of that name at this timestep, as for tiles or skip-layer guidance


class Pass(NamedTuple):
    """One forward call of a patched model."""

    generation: "Generation"
    step: Step | None  # within the window; None if it is not known
    index: int | None  # type: ignore[assignment]  # timesteps since the window began; a second-order step has two
    window: int  # from 0; a new one starts whenever the schedule does
    branch: Branch
    pictures: tuple[Span, ...] | None  # the grids of the picture and of its references; None if there are none
    inputs: Mapping[str, torch.Tensor]  # forward's tensor arguments by name, detached and unsplit
    pipeline: Any  # the one that is running, or None
    scheduler: Any
    model: Any  # None if its `__call__` is inside a compiled graph

    @property
    def traced(self) -> bool:
        """If so, features cannot go around the pass."""
        return self.model is None


class Generation:
    """One call of a pipeline, or one run of a user's loop. It belongs to one thread.

    Attributes:
        memory: for features' tensors. It is emptied when a window or the generation ends, however that happens.
        records: for what features report.
        on_end: closed when the generation ends.
        passes: the pass that each patched is in.
        is_a_call: of a pipeline, and not a loop of the user's own around its parts.
        caller: stands for whatever has run a pass since `set_step`, if anything has.
    """

    def __init__(self, config: Config, clock: Clock) -> None:
        self.engine, self.clock = Engine(config), clock
        self.window = 0
        self.has_ended = self.is_a_call = False
        self.caller: object = None
        self.memory: dict[Hashable, Any] = {}
        self.records: dict[Hashable, Any] = {}
        self.on_end = contextlib.ExitStack()
        self.passes: dict[object, Pass] = {}
        self._prompts: dict[Hashable, str] = {}
        self._moment: Hashable = None
        self._repeats: Counter[Hashable] = Counter()

    def note(self, text: str) -> None:
        self.engine.note(text)

    def cannot(self, text: str) -> None:
        """Something that the config asks for is not being done. The report says so, and `strict` raises."""
        self.engine.cannot(text)

    def branch(self, model: str, moment: Hashable, name: str | None, prompt: torch.Tensor | None) -> Branch:
        """Call once for each pass. Those of one timestep have the same `moment`."""
        if name is None:
            likeness = None if prompt is None or prompt.is_meta else _likeness(prompt)
            name = self._prompts.setdefault(likeness, f"prompt {len(self._prompts)}")
        if (self.window, moment) != self._moment:
            self._moment = self.window, moment
            self._repeats.clear()
        self._repeats[model, name] += 1
        return Branch(name, self._repeats[model, name] - 1)

    def next_window(self) -> None:
        self._note_missed_steps()
        self.window += 1
        self.memory.clear()

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._note_missed_steps()
            self.memory.clear()
            self.passes.clear()
            self.engine.end_generation()
            self.on_end.close()

    def _note_missed_steps(self) -> None:
        step = self.engine.step
        if step and step.number + 1 < step.total and schedule.is_set(self.engine.config.dense_last_steps):
            self.note(f"denoising ended after step {step.number + 1} of {step.total}, short of dense_last_steps")


def _likeness(prompt: torch.Tensor) -> Hashable:
    """Pipelines cast and copy a prompt anew for each pass, so its identity says nothing."""
    return prompt.shape, float(prompt.sum(dtype=torch.float32).nan_to_num())
