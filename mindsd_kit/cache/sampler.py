"""The scheduler's side of the cache: forecasts go in on skipped steps, and gaps are replayed on computed ones."""

from typing import Any

import torch

from mindsd_kit.cache.estimate import PsnrEstimate
from mindsd_kit.cache.forecast import Forecast, Moment
from mindsd_kit.cache.guidance import branches_in, find_mix
from mindsd_kit.cache.hook import Arguments, StepHook
from mindsd_kit.cache.replay import Gap
from mindsd_kit.cache.schedulers import level_of
from mindsd_kit.cache.tensors import tensors_in


def can_follow(arguments: Arguments) -> bool:
    """Whether the scheduler gets an output for each value of the latents, and perhaps a variance."""
    guided, latents = next(iter(arguments.values())), arguments.get("sample")
    if not (isinstance(guided, torch.Tensor) and isinstance(latents, torch.Tensor) and latents.ndim > 1):
        return False
    batch, channels, *others = latents.shape
    return latents.is_floating_point() and guided.shape in (latents.shape, (batch, 2 * channels, *others))


class Sampler:
    """Takes one scheduler's steps through one window."""

    def __init__(self, scheduler: Any, estimate: PsnrEstimate) -> None:
        self.hook, self._scheduler, self._estimate = StepHook(scheduler), scheduler, estimate
        self.forget()

    def forget(self) -> None:
        """The steps of an open gap stay as they were forecast."""
        self._forecast = Forecast()
        self._gap: Gap | None = None

    def step_skipped(self, position: float, arguments: Arguments, outputs: list[Any]) -> Any:
        """`outputs` are those that the skipped passes have returned. They show the step's guidance."""
        (name, guided), latents = next(iter(arguments.items())), arguments["sample"]
        moment = self._moment(position, arguments, outputs)
        if self._gap is None:
            self._gap = Gap(self._scheduler, self.hook.step, latents)
        self._estimate.add_skipped_step()
        return self._gap.take(moment, {**arguments, name: self._forecast.at(moment, latents).to(guided.dtype)})

    def step_computed(self, position: float, arguments: Arguments, outputs: list[Any], is_last: bool) -> Any:
        (name, guided), latents = next(iter(arguments.items())), arguments["sample"]
        moment, gap, self._gap = self._moment(position, arguments, outputs), self._gap, None
        self._forecast.learn(moment, guided, latents, outputs)
        if gap is not None:
            arguments, is_edited = gap.replay(self._forecast, arguments)
            arguments[name] = self._forecast.at(moment, arguments["sample"]).to(guided.dtype)
            self._estimate.add_gap(len(gap), arguments["sample"] - latents, is_edited, moment.level)
        result = self.hook.step(arguments)
        if is_last:
            self._estimate.end_window(tensors_in(result)[0])
        return result

    def _moment(self, position: float, arguments: Arguments, outputs: list[Any]) -> Moment:
        guided, latents = next(iter(arguments.values())), arguments["sample"]
        mix = find_mix(guided[:, : latents.shape[1]], branches_in(outputs, latents), latents)
        return Moment(position, level_of(self._scheduler, arguments.get("timestep")), mix)
