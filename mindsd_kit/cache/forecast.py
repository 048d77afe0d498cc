"""From the last two computed steps, the guided output of the steps between and after them.

All guidance branches skip the same steps, since guidance would magnify any difference in their errors.
"""

from typing import Any, NamedTuple

import torch

from mindsd_kit.cache.guidance import Mix, branches_in, change_of_guidance
from mindsd_kit.cache.schedulers import Level
from mindsd_kit.cache.tensors import map_tensors, per_sample, sampled, slope, tensors_in


class Moment(NamedTuple):
    """One call of the scheduler."""

    position: float
    level: Level
    mix: Mix


class Computed:
    """What a computed step says about the steps near it.

    A noise prediction changes quickly with the latents, so something steadier is kept. A model that predicts the clean
    sample hardly passes on a change in its input, and its clean sample is kept. The others pass it on, and the
    direction from noise to the clean sample is kept. Either choice costs the other kind of model 4 to 8 dB.
    """

    def __init__(self, moment: Moment, guided: torch.Tensor, latents: torch.Tensor, outputs: list[Any]) -> None:
        self.moment, self._outputs, level = moment, outputs, moment.level
        passed_on = level.of_latents + level.of_output * moment.mix.of_latents
        self._direction = per_sample((passed_on * (level.signal + level.noise)).clamp(0, 1), latents)  # 0 for clean
        self._of_output, of_latents = self._factors(level)
        self._kept = torch.addcmul(self._of_output * guided[:, : latents.shape[1]], of_latents, latents)
        self._variance = guided[:, latents.shape[1] :].float().clone()  # empty unless the model has learned one

    def held(self, moment: Moment, latents: torch.Tensor) -> torch.Tensor:
        """The guided output at another step, if what is kept has not changed."""
        kept, (of_output, of_latents) = self._kept, self._factors(moment.level)
        if moment is not self.moment:
            change = change_of_guidance(branches_in(self._outputs, latents), self.moment.mix, moment.mix)
            kept = kept if change is None else torch.addcmul(kept, self._of_output, change)
        guided = torch.addcmul(kept, -of_latents, latents).div_(of_output)
        return torch.cat([guided, self._variance], dim=1) if self._variance.numel() else guided

    def _factors(self, level: Level) -> tuple[torch.Tensor, torch.Tensor]:
        """What is kept, as multiples of the guided output and of the latents."""
        total = level.signal + level.noise
        scale = (level.noise + (1 - self._direction) * level.signal) / total
        return level.of_output / scale, (level.of_latents - self._direction / total) / scale


class Forecast:
    """Interpolates between two computed steps, and continues their trend after them.

    Between half of the trend and all of it is followed, by how much of the last one came true. Guidance makes all of
    it overshoot, and following only what came true lags behind.
    """

    def __init__(self) -> None:
        self._steps: list[Computed] = []
        self._trust: torch.Tensor | float = 1.0

    def learn(self, moment: Moment, guided: torch.Tensor, latents: torch.Tensor, outputs: list[Any]) -> None:
        self._steps = [step for step in self._steps if step.moment.position < moment.position]
        if len(self._steps) == 2:
            before, held = (sampled(step.held(moment, latents), len(latents)) for step in self._steps)
            trend = self._reach(moment) * (held - before)
            came_true = slope(sampled(guided, len(latents)) - held, trend).clamp(0, 1)
            self._trust = per_sample((1 + came_true) / 2, latents)
            del self._steps[0]
        self._steps.append(Computed(moment, guided, latents, outputs))

    def at(self, moment: Moment, latents: torch.Tensor) -> torch.Tensor:
        held = self._steps[-1].held(moment, latents)
        if len(self._steps) < 2 or not (reach := self._reach(moment)):
            return held
        trend = self._steps[0].held(moment, latents).sub_(held)
        return held.sub_(trend.mul_(reach * (self._trust if reach > 0 else 1.0)))

    def _reach(self, moment: Moment) -> float:
        first, second = (step.moment.position for step in self._steps)
        return (moment.position - second) / (second - first)


class Outputs:
    """The denoiser's own outputs, which a skipped pass must return. They count only where no scheduler is replayed."""

    def __init__(self) -> None:
        self._steps: list[tuple[float, list[Any]]] = []
        self._trust: torch.Tensor | float = 1.0

    def __len__(self) -> int:
        """The passes in a step."""
        return len(self._steps[-1][1]) if self._steps else 0

    def learn(self, position: float, outputs: list[Any]) -> None:
        self._steps = [step for step in self._steps if step[0] < position]
        if len(self._steps) == 2:
            before, held, now = (sampled(tensors_in(each)[0]) for _, each in (*self._steps, (position, outputs)))
            self._trust = slope(now - held, self._reach(position) * (held - before)).clamp(0, 1).squeeze()
        self._steps = [*self._steps[-1:], (position, outputs)]

    def at(self, position: float, number: int) -> Any:
        """New tensors, which the pipeline may write to."""
        weight = self._reach(position) * self._trust if len(self._steps) == 2 else 0.0

        def continued(held: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
            return held + weight * (held - before) if held.is_floating_point() else held.clone()

        return map_tensors(continued, self._steps[-1][1][number], self._steps[0][1][number])

    def _reach(self, position: float) -> float:
        """Nothing will correct this trend, so it is followed no further than it was observed."""
        (first, _), (second, _) = self._steps
        return min((position - second) / (second - first), 1.0)
