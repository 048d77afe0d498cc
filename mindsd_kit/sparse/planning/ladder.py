"""The budgets that a head tries under an error limit, and the first of them that will do."""

import math

import torch

LEVELS = 12  # from the plan's own budget up to every block
_RANKED_ROWS = 16  # query blocks whose priorities mark out the budgets
_ALL = 0.97  # From this share on, every block is kept: other query blocks may lie wholly below the ranked ones.


class Ladder:
    """Turns a share of a head's skipped blocks into the priority that admits that many. Heads are on the first axis."""

    def __init__(self, priority: torch.Tensor, skipped: torch.Tensor, kept_share: float) -> None:
        stride = math.ceil(priority.shape[1] / _RANKED_ROWS)
        priority, skipped = priority[:, ::stride].flatten(1), skipped[:, ::stride].flatten(1)
        self._ranked = torch.where(skipped, priority, -1).sort(dim=1, descending=True).values
        self._count = skipped.sum(dim=1, keepdim=True)
        # The total work grows by the same factor from each level to the next.
        growth = 1 / min(max(kept_share, 0.03), 0.9)
        steps = growth ** torch.linspace(0, 1, LEVELS, device=priority.device, dtype=torch.float32)
        self.shares = ((steps - steps[0]) / (steps[-1] - steps[0])).expand(len(priority), -1)

    def threshold(self, shares: torch.Tensor) -> torch.Tensor:
        index = ((shares * self._count).ceil().long() - 1).clamp(0, self._ranked.shape[1] - 1)
        return self._ranked.gather(1, index).masked_fill(shares <= 0, math.inf).masked_fill(shares >= _ALL, -math.inf)

    def first_within(self, limit: float, bound: torch.Tensor) -> torch.Tensor:
        """`[heads, 1]`: the threshold at which `bound`, `[heads, levels]`, falls to the limit for good."""
        index = torch.arange(LEVELS, device=bound.device)
        bound = bound.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(index == LEVELS - 1, 0)
        above = ((bound > limit) * (index + 1)).amax(dim=1, keepdim=True)
        below = (above - 1).clamp(min=0)
        high, low = bound.gather(1, below), bound.gather(1, above)
        # The squared error falls ever more slowly, so a straight line between two levels is on the safe side.
        along = ((high - limit) / (high - low)).nan_to_num(nan=1).clamp(0, 1)
        return self.threshold(torch.lerp(self.shares.gather(1, below), self.shares.gather(1, above), along))
