"""What the blocks added in one guidance branch, and what they would add at steps nearby."""

import torch

_FITTED_CHANNELS = 128  # Channels and not tokens, so that ranks that split the tokens get the sums of one process.


class Residuals:
    """The latest residual of each output head, and its change from the one before: two tensors a head."""

    def __init__(self, position: int, values: list[torch.Tensor], has_base: bool) -> None:
        self.position, self.has_base = position, has_base
        self._values = values
        self._changes: list[torch.Tensor] = []
        self._span = 0

    def advance(self, position: int, values: list[torch.Tensor]) -> torch.Tensor | None:
        """Take over newly computed residuals. Returns the sums that `trust` needs, once there was a trend to test."""
        changes = [old.neg_().add_(new) for old, new in zip(self._values, values, strict=True)]  # no fourth tensor
        sums = None
        if self._changes:
            actual, expected = _sample(changes[0]), _sample(self._changes[0]) * self._reach(position)
            sums = torch.stack([(actual * expected).sum(), expected.square().sum()])
        self._span, self.position, self._values, self._changes = position - self.position, position, values, changes
        return sums

    def at(self, position: int, trust: torch.Tensor | float) -> list[torch.Tensor]:
        """Interpolated up to the latest computed position, and extrapolated beyond it."""
        if not self._changes or position == self.position:
            return self._values
        weight = self._reach(position) * (trust if position > self.position else 1.0)
        pairs = zip(self._values, self._changes, strict=True)
        if isinstance(weight, torch.Tensor):
            return [torch.addcmul(value, change, weight.to(value.device)) for value, change in pairs]
        return [torch.add(value, change, alpha=weight) for value, change in pairs]

    def _reach(self, position: int) -> float:
        """A trend is followed no further than it was observed."""
        return max(-1.0, min((position - self.position) / self._span, 1.0))


def trust(sums: torch.Tensor) -> torch.Tensor:
    """How much of the last extrapolation came true, from 0 to 1, by least squares.

    Noise, as from a stochastic sampler, brings it to 0, and then the last residual is simply held.
    """
    return (sums[0] / sums[1]).nan_to_num(0.0).clamp(0, 1)


def _sample(x: torch.Tensor) -> torch.Tensor:
    return x[..., :: max(1, x.shape[-1] // _FITTED_CHANNELS)].float()
