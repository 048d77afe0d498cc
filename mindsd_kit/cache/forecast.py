"""One window of denoising, as the replay cache sees it: what has been computed, and what follows from that."""

from collections.abc import Callable, Hashable

import torch

from mindsd_kit.cache.placement import Agree, Chooser
from mindsd_kit.cache.residuals import Residuals, trust

Prediction = tuple[list[torch.Tensor], bool]  # the residuals, and whether the first has a base


class Forecast:
    """All branches skip the same steps and trust their trends equally, since guidance magnifies any difference."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._model: object = None
        self._branches: dict[Hashable, Residuals] = {}
        self._fresh: set[Hashable] = set()  # computed in the latest computed step, or since
        self._step, self._is_due = -1, True
        self._sums: torch.Tensor | None = None
        self._trust: torch.Tensor | float = 1.0

    def switches_to(self, model: object) -> bool:
        """If another model ran last, nothing of it is kept."""
        if model is self._model:
            return False
        self._model, self._sums, self._trust = model, None, 1.0
        self._keep_only(set())
        return True

    def is_due(self, step: int, branch: Hashable, latents: torch.Tensor, agree: Agree) -> bool:
        """Whether this step runs the blocks. Its first pass decides."""
        if step == self._step:
            return self._is_due
        self._keep_only(self._fresh)
        is_due = not self.knows(branch) or self._chooser.is_due(step, branch, latents, agree)
        if is_due:
            self._fresh, self._sums = set(), None
            self._chooser.spend(step)
        elif self._sums is not None:
            self._trust, self._sums = trust(agree(self._sums)), None
        self._step, self._is_due = step, is_due
        return is_due

    def knows(self, branch: Hashable) -> bool:
        return branch in self._branches

    def at(self, branch: Hashable, position: int) -> Prediction:
        return self.later(branch, position)()

    def later(self, branch: Hashable, position: int) -> Callable[[], Prediction]:
        """`at`, with whatever is known by the time that it is called."""
        residuals = self._branches[branch]
        return lambda: (residuals.at(position, self._trust), residuals.has_base)

    def learn(
        self,
        branch: Hashable,
        position: int,
        found: list[torch.Tensor],
        has_base: bool,
        latents: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        """After a pass that ran the blocks."""
        self._fresh.add(branch)
        if not self.knows(branch) or position <= self._branches[branch].position:
            self._branches[branch] = Residuals(position, found, has_base)
        elif (sums := self._branches[branch].advance(position, found)) is not None:
            self._sums = sums if self._sums is None else self._sums + sums
        self._chooser.observe(branch, latents, output)

    def forget(self, branch: Hashable) -> None:
        """What `later` has returned still works."""
        del self._branches[branch]
        self._chooser.forget(branch)

    def _keep_only(self, branches: set[Hashable]) -> None:
        for stale in self._branches.keys() - branches:
            self.forget(stale)
