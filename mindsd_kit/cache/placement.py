"""Which steps run the denoiser: a fixed share of them, or those that a gate picks as the generation goes."""

import math
from typing import Any

import torch

from mindsd_kit.cache.tensors import distance, magnitude, sampled, tensors_in
from mindsd_kit.sparse.schedule import MIN_STEPS_TO_CACHE


class Placement:
    def is_due(self, step: int, latents: torch.Tensor) -> bool:
        """Asked at the first pass of a step that could be skipped."""
        raise NotImplementedError

    def spend(self, step: int) -> None:
        """This step is computed, whether it was due or not."""

    def observe(self, latents: torch.Tensor, outputs: list[Any]) -> None:
        """After the passes of a computed step."""

    def forget(self) -> None:
        """The steps so far say nothing about the next ones."""


class Budget(Placement):
    """Spreads the computed steps evenly between a warm-up and the end. It never reads from the device.

    The share is fixed, because a threshold gives another speed on each model, and can go far below what is safe.

    Args:
        first, last: how many steps at each end must run in any case.
    """

    def __init__(self, share: float, total: int, first: int, last: int) -> None:
        self.count = max(2, math.floor(share * total + 1e-9))
        # The first steps settle the layout. The last returns the predicted clean sample, so a gap just before it
        # would go uncorrected.
        self._start = max(first, self.count // 5, 1)
        self._end = total - max(last, 2 if self.count >= 8 else 1)
        self.fixed = min(total, self._start + total - self._end)
        self._spare = self.count - self.fixed
        self._last_gap = 0.5 if self.count >= 8 else 1  # as a share of the others. Outputs change fastest there.
        self._latest = self._start - 1
        self._widest = math.floor(self._stride()) + 1

    def is_due(self, step: int, latents: torch.Tensor | None = None) -> bool:
        # Steps that ran out of turn count towards the budget, until that would widen the gaps by more than a step.
        stride = min(round(self._stride()), self._widest)
        return step < self._start or step >= min(self._latest + stride, self._end - max(self._spare, 0))

    def spend(self, step: int) -> None:
        self._latest = step
        self._spare -= self._start <= step < self._end

    def _stride(self) -> float:
        return (self._end - self._latest) / (self._spare + self._last_gap if self._spare > 0 else 1)


def planned_steps(share: float, total: int, first: int = 0, last: int = 0) -> tuple[int, ...]:
    """The steps that a budget computes, as long as the denoiser's conditioning stays the same."""
    budget, steps = Budget(share, total, first, last), []
    for step in range(total):
        if total < MIN_STEPS_TO_CACHE or budget.is_due(step):
            budget.spend(step)
            steps.append(step)
    return tuple(steps)


class Gate(Placement):
    """Computes a step once the output is expected to have changed by `threshold`, as a share of its size.

    The output is taken to follow the latents at the rate of the last two computed steps, as in EasyCache. Ranks decide
    alike without a message, because each has the whole latents and the whole output.
    """

    def __init__(self, threshold: float, total: int, first: int, last: int) -> None:
        self._threshold, self._start, self._end = threshold, max(first, 3), total - max(last, 2)
        self._seen: list[tuple[torch.Tensor, torch.Tensor]] = []  # samples of the latents and of the outputs

    def is_due(self, step: int, latents: torch.Tensor) -> bool:
        if not self._start <= step < self._end or len(self._seen) < 2:
            return True
        (earlier, before), (latest, output) = self._seen
        expected = distance(output, before) * distance(sampled(latents).to(output.device), latest)
        return not expected < self._threshold * magnitude(output) * distance(latest, earlier)  # also if one is NaN

    def observe(self, latents: torch.Tensor, outputs: list[Any]) -> None:
        output = torch.cat([sampled(tensors_in(each)[0]) for each in outputs], dim=1)
        self._seen = [*self._seen[-1:], (sampled(latents).to(output.device), output)]

    def forget(self) -> None:
        self._seen = []
