"""The generation context: what is running in this thread, from the pipeline's call down to one forward pass."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

import torch

from mindsd_kit.config import Config
from mindsd_kit.layout import Span
from mindsd_kit.parallel.groups import Group, RankGroups
from mindsd_kit.parallel.reports import gather_report
from mindsd_kit.patching.steps import Clock
from mindsd_kit.sparse import schedule
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.schedule import Step


class State:
    """What a feature keeps during one generation. `Generation.state` makes it, without arguments."""

    def release(self) -> None:
        """Drop all tensors, and keep what the report needs. Called when a window or the generation ends."""


_S = TypeVar("_S", bound=State)


class Branch(NamedTuple):
    """Which guidance pass this is. It is the same from step to step, also when another branch is skipped."""

    name: str  # as the pipeline's `cache_context` has it, or else "prompt 0", "prompt 1", … by the text's values
    repeat: int = 0  # earlier passes of that name at this timestep, as for tiles or skip-layer guidance


class Pass(NamedTuple):
    """One forward call of a patched model."""

    generation: "Generation"
    owner: object  # the PatchedModel
    step: Step | None  # within the window; None if it is not known
    index: int | None  # type: ignore[assignment]  # timesteps since the window began; a second-order step has two
    window: int  # from 0; a new one starts whenever the schedule does
    branch: Branch
    turn: int  # earlier passes at this timestep, of any branch and model
    spans: tuple[Span, ...] | None  # the grids of the image or video and of its references; None if there are none
    inputs: Mapping[str, torch.Tensor]  # forward's tensor arguments by name, detached and unsplit
    pipeline: Any  # the one that is running, or None
    scheduler: Any
    model: Any  # None if its `__call__` is inside a compiled graph
    ranks: Group | None  # those that share its tokens, by the `ulysses` key or by `enable_parallelism`

    @property
    def traced(self) -> bool:
        """If so, features cannot go around the pass."""
        return self.model is None


class Generation:
    """One call of a patched pipeline, or else one run through a schedule. It belongs to one thread.

    Attributes:
        caller: stands for the pipeline call that is driving it, and is None in a loop of the user's own.
        is_manual: its steps come from `set_step`.
        ranks: the ranks that share it, whose reports are gathered at its end.
        traced_pass: the latest pass that began inside a compiled graph, where its end cannot be seen.
    """

    def __init__(self, config: Config, clock: Clock) -> None:
        self.engine, self.clock = Engine(config), clock
        self.window = 0
        self.has_ended = self.is_manual = False
        self.caller: object = None
        self.ranks = RankGroups()
        self.traced_pass: Pass | None = None
        self._gathered: Report | None = None
        self._states: dict[tuple[type[State], Hashable], State] = {}
        self._prompts: dict[Hashable, str] = {}
        self._moment: Hashable = None
        self._repeats: Counter[Hashable] = Counter()

    @property
    def is_denoising(self) -> bool:
        """Whether it is past its first pass, and short of its last step."""
        step = self.engine.step
        return step is not None and step.number + 1 < step.total

    def state(self, kind: type[_S], owner: Hashable = None) -> _S:
        """The generation's one object of that kind, or with `owner=self` in a feature, the one of that model."""
        if (kind, owner) not in self._states:
            self._states[kind, owner] = kind()
        return cast(_S, self._states[kind, owner])

    def note(self, text: str) -> None:
        self.engine.note(text)

    def cannot(self, text: str) -> None:
        """Something that the config asks for is not being done. The report says so, and `strict` raises."""
        self.engine.cannot(text)

    def branch(self, model: str, moment: Hashable, name: str | None, prompt: torch.Tensor | None) -> tuple[Branch, int]:
        """Call once for each pass, for its branch and turn. Those of one timestep have the same `moment`."""
        if name is None:
            fingerprint = None if prompt is None or prompt.is_meta else _fingerprint(prompt)
            name = self._prompts.setdefault(fingerprint, f"prompt {len(self._prompts)}")
        if (self.window, moment) != self._moment:
            self._moment = self.window, moment
            self._repeats.clear()
        self._repeats[model, name] += 1
        return Branch(name, self._repeats[model, name] - 1), self._repeats.total() - 1

    def next_window(self) -> None:
        self._end_window()
        self.window += 1

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended, self.traced_pass = True, None
            self._end_window()
            self.engine.end_generation()

    def gather_reports(self) -> None:
        """All ranks call this together, so that any one of them can ask for the report later."""
        if any(self.ranks):
            self._gathered = gather_report(self.engine.report(), self.ranks)

    def report(self) -> Report:
        return self._gathered or self.engine.report()

    def _end_window(self) -> None:
        if self.is_denoising and (step := self.engine.step) and schedule.is_set(self.engine.config.dense_last_steps):
            self.note(f"denoising ended after step {step.number + 1} of {step.total}, short of dense_last_steps")
        for state in list(self._states.values()):
            state.release()


def _fingerprint(prompt: torch.Tensor) -> Hashable:
    """Pipelines cast and copy a prompt anew for each pass, so its identity says nothing."""
    return prompt.shape, float(prompt.sum(dtype=torch.float32).nan_to_num())


@dataclass(frozen=True)
class Context:
    """It is replaced rather than changed, so a thread or task that inherits it disturbs no other.

    Attributes:
        pipeline: the patched pipeline that is being called.
        generations: that call's, by patch. The pipeline's own comes first; a shared model may carry a later patch.
        extra_inputs: what the pipeline knows and never tells its model, for the family to read beside the arguments.
        branch_name, branch_options: the arguments of the model's `cache_context`.
        current: the forward pass that is under way.
    """

    pipeline: Any = None
    generations: dict[Any, Generation] = field(default_factory=dict)
    extra_inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    branch_name: str | None = None
    branch_options: Mapping[str, Any] | None = None
    current: Pass | None = None


_context: ContextVar[Context] = ContextVar("mindsd_kit")


def get() -> Context:
    return _context.get(None) or Context()


@contextlib.contextmanager
def using(**fields: Any) -> Iterator[Context]:
    """The context with these fields replaced, for the length of a `with` block."""
    token = _context.set(replace(get(), **fields))
    try:
        yield get()
    finally:
        _context.reset(token)
