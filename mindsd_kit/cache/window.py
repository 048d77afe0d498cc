"""The `replay` cache over one run through a schedule: which passes run, and what the others return.

A round is the passes of one timestep, usually one for each guidance branch, and then the scheduler's step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mindsd_kit.cache import schedulers
from mindsd_kit.cache.conditioning import Conditioning
from mindsd_kit.cache.estimate import PsnrEstimate
from mindsd_kit.cache.forecast import Outputs
from mindsd_kit.cache.hook import Arguments, StepHook
from mindsd_kit.cache.placement import Placement
from mindsd_kit.cache.sampler import Sampler, can_follow
from mindsd_kit.cache.tensors import map_tensors, tensors_in

EDITED = "values that were changed between steps, as by inpainting or a callback, were predicted without replay"
_NO_SCHEDULER = "cached steps were predicted without replay: the loop does not call its scheduler's step() once a step"
_NO_TENSORS = "steps were not cached: the model returns no tensor, tuple, list, dict or diffusers output"
_CHANGED = "steps were computed, beyond the budget if need be, because {} changed"
MODEL = "the model"  # among a request's arguments. It changes when a second expert takes over, which needs no note.


class PassRequest(NamedTuple):
    """One pass that the pipeline asks for."""

    step: int
    timestep_index: int  # since the window began
    latents: torch.Tensor
    arguments: Mapping[str, Any]  # whatever decides the answer, by name
    run: Callable[[], Any]


@dataclass
class _Round:
    step: int
    index: int
    position: float
    is_computed: bool
    latents: torch.Tensor | None
    passes: int = 0
    is_over: bool = False
    is_doubtful: bool = False  # Its outputs are incomplete, or were used beside forecast ones, so none is kept.
    outputs: list[Any] = field(default_factory=list)  # copies of what the computed passes have returned
    skipped: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)  # how to run each, and what it returned


class Window:
    """`scheduler` is the one that drives the loop, or None."""

    def __init__(
        self, placement: Placement, total: int, scheduler: Any, estimate: PsnrEstimate, note: Callable[[str], None]
    ) -> None:
        self._placement, self._total, self._scheduler = placement, total, scheduler
        self._note = note
        self.sampler = Sampler(scheduler, estimate) if StepHook.fits(scheduler) else None
        self._conditioning: list[Conditioning] = []
        self._outputs = Outputs()
        self._round: _Round | None = None
        estimate.begin_window(total)

    def answer(self, request: PassRequest) -> Any:
        """The pass's output, computed or forecast."""
        now = self._round if self._continues(request) else None
        if now is None:
            self._end_round(has_stepped=False)
        number = 0 if now is None else now.passes
        if number == len(self._conditioning):
            self._conditioning.append(Conditioning())
        change = self._conditioning[number].changed(request.arguments, request.latents)
        if change or 0 < len(self._outputs) <= number:
            self._forget(change or "the number of passes")
        if now is None:
            now = self._round = self._begin_round(request)
        now.passes += 1
        if now.is_computed:
            output = self._compute(now, request.run)
        elif len(self._outputs):
            now.skipped.append((request.run, output := self._outputs.at(now.position, number)))
            if self.sampler is None:
                self._note(_NO_SCHEDULER)
        else:
            output = self._compute_late(now, request.run)
        if self.sampler is not None:
            self.sampler.hook.set(self._step)
        elif now.step + 1 == self._total:
            self.release()
        return output

    def release(self) -> None:
        """Frees all tensors. The VAE needs the memory, and nothing tells that a loop of the user's own is over."""
        self._forget()
        self._conditioning, self._round = [], None
        if self.sampler is not None:
            self.sampler.hook.remove()

    def _continues(self, request: PassRequest) -> bool:
        now = self._round
        if now is None or now.index != request.timestep_index:
            return False
        if now.is_over and now.index == 0:  # Each tile of a panorama takes a step. PNDM repeats only later timesteps.
            self._forget()
            self.sampler, now.is_over, now.is_doubtful = None, False, True
        return not now.is_over

    def _begin_round(self, request: PassRequest) -> _Round:
        step, before = request.step, self._round
        if before is not None and before.step == step and (before.is_computed or len(self._outputs)):
            is_computed = before.is_computed  # the second half of a second-order step
        elif is_computed := not len(self._outputs) or self._placement.is_due(step, request.latents):
            self._placement.spend(step)
        position = schedulers.position(self._scheduler, step, request.timestep_index)
        return _Round(step, request.timestep_index, position, is_computed, request.latents)

    def _compute(self, now: _Round, run: Callable[[], Any]) -> Any:
        output = run()
        now.outputs.append(map_tensors(torch.clone, output))
        return output

    def _compute_late(self, now: _Round, run: Callable[[], Any]) -> Any:
        """A later pass has changed, such as that of the negative prompt. The earlier ones' outputs are overwritten."""
        now.is_computed = now.is_doubtful = True
        self._placement.spend(now.step)
        for earlier, _ in now.skipped:
            self._compute(now, earlier)
        output = self._compute(now, run)
        for (_, returned), computed in zip(now.skipped, now.outputs, strict=False):
            map_tensors(torch.Tensor.copy_, returned, computed)
        return output

    def _step(self, arguments: Arguments) -> Any:
        now, sampler = self._round, self.sampler
        assert now is not None
        assert sampler is not None
        if not can_follow(arguments):
            return sampler.hook.step(arguments)
        if now.is_computed:
            self._check_passes(now)
            result = sampler.step_computed(now.position, arguments, now.outputs, now.step + 1 == self._total)
        else:  # All branches, so that guidance which has just stopped is seen as a change of scale.
            outputs = [self._outputs.at(now.position, number) for number in range(len(self._outputs))]
            result = sampler.step_skipped(now.position, arguments, outputs)
        self._end_round(has_stepped=True)
        if now.step + 1 == self._total:
            self.release()
        return result

    def _end_round(self, has_stepped: bool) -> None:
        if (now := self._round) is None or now.is_over:
            return
        if not has_stepped and self.sampler is not None:
            self.sampler.hook.remove()
            self.sampler = None
        self._check_passes(now)
        del self._conditioning[now.passes :]
        if not all(map(tensors_in, now.outputs)):
            self._note(_NO_TENSORS)
        elif now.is_doubtful:
            self._forget()
        elif now.is_computed and now.latents is not None:
            self._outputs.learn(now.position, now.outputs)
            self._placement.observe(now.latents, now.outputs)
        self._round = _Round(now.step, now.index, now.position, now.is_computed, None, now.passes, is_over=True)

    def _check_passes(self, now: _Round) -> None:
        if now.passes < len(self._outputs):
            self._forget("the number of passes")

    def _forget(self, change: str = MODEL) -> None:
        """The steps so far say nothing about the next one, which is therefore computed."""
        if change != MODEL:
            self._note(_CHANGED.format(change))
        self._outputs = Outputs()
        self._placement.forget()
        if self.sampler is not None:
            self.sampler.forget()
