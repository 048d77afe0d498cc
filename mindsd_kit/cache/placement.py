"""Which steps run the blocks: a fixed share of them, or those that a gate picks from the clip."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

MIN_STEPS = 10  # Shorter schedules are those of distilled models, whose steps have little in common.

# Sums a statistic over the ranks that share a generation, so that all of them decide alike.
Agree = Callable[[torch.Tensor], torch.Tensor]


class Chooser:
    def is_due(self, step: int, branch: Hashable, latents: torch.Tensor, agree: Agree) -> bool:
        """Asked at a step's first pass, if its branch could be predicted."""
        raise NotImplementedError

    def spend(self, step: int) -> None:
        """This step runs the blocks, whether it was due or not."""

    def observe(self, branch: Hashable, latents: torch.Tensor, output: torch.Tensor) -> None:
        """After each pass that ran the blocks."""

    def forget(self, branch: Hashable) -> None:
        pass


class Budget(Chooser):
    """Spreads the computed steps evenly between a warm-up and the end. It never reads from the device.

    Args:
        first, last: how many steps at each end must run in any case.
    """

    def __init__(self, share: float, total: int, first: int, last: int) -> None:
        self.count = max(2, math.floor(share * total + 1e-9))
        # The first steps settle the layout. The last one moves furthest, so no gap should end on it.
        self._start = max(first, self.count // 5, 1)
        self._end = total - max(last, 2 if self.count >= 8 else 1)
        self.fixed = min(total, self._start + total - self._end)
        self._spare = self.count - self.fixed
        self._latest = 0

    def is_due(self, step: int, *_: object) -> bool:
        # Worked out afresh each time, since a second expert or a new branch may have taken a step out of turn.
        gap = (self._end - self._latest) / (max(self._spare, 0) + 1)
        return step < self._start or step >= min(self._latest + round(gap), self._end)

    def spend(self, step: int) -> None:
        self._latest = step
        self._spare -= self._start <= step < self._end


class _Computed(NamedTuple):
    latents: torch.Tensor
    output: torch.Tensor
    sums: torch.Tensor | None  # since the computed pass before: the output's change, its size, the latents' change


class Gate(Chooser):
    """Runs the blocks once the output is expected to have changed by `threshold`, as a share of its size.

    The output is taken to follow the latents at the rate of the last two computed steps, as in EasyCache.
    """

    def __init__(self, threshold: float, total: int, first: int, last: int) -> None:
        self._threshold, self._start, self._end = threshold, max(first, 3), total - max(last, 2)
        self._branches: dict[Hashable, _Computed] = {}

    def is_due(self, step: int, branch: Hashable, latents: torch.Tensor, agree: Agree) -> bool:
        if not self._start <= step < self._end or (own := self._branches[branch]).sums is None:
            return True
        outputs = torch.stack([each.sums[:2] for each in self._branches.values() if each.sums is not None]).sum(0)
        drift = distance(latents, own.latents).to(outputs.device)
        change, size, stride, moved = agree(torch.cat([outputs, own.sums[2:], drift[None]])).tolist()
        return not change * moved < self._threshold * size * stride  # also if any of them is NaN

    def observe(self, branch: Hashable, latents: torch.Tensor, output: torch.Tensor) -> None:
        sums = None
        if (before := self._branches.get(branch)) is not None:
            stride = distance(latents, before.latents).to(output.device)
            sums = torch.stack([distance(output, before.output), magnitude(output), stride])
        self._branches[branch] = _Computed(latents.clone(), output.clone(), sums)

    def forget(self, branch: Hashable) -> None:
        del self._branches[branch]


def magnitude(x: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(x, 1, dtype=torch.promote_types(x.dtype, torch.float32))


def distance(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return magnitude(x - y)
