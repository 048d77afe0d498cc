"""What the skipped steps have cost, estimated from how far each replay moved the latents."""

import math

import torch

from mindsd_kit.cache.schedulers import Level

# The squared error that a replay leaves grows with its squared correction, with the gap's steps, with the square
# of their length, and with the share of noise that is still to be removed. The factor was fitted at 50 steps, on
# google/ddpm-cifar10-32 and the demo model. It leans to the pessimistic side, since a few seeds magnify every error.
_LEFT, _FITTED_STEPS = 0.9, 50
_UNREPLAYED = 4  # A step that was only forecast is taken to cost this many times a replayed one.


class PsnrEstimate:
    """Of one generation. Its sums stay on the device until `psnr` is called."""

    def __init__(self) -> None:
        self._windows: list[torch.Tensor] = []  # the squared error of each, over its squared range
        self.was_edited: torch.Tensor | bool = False  # whether something has changed the latents inside a gap
        self.begin_window(_FITTED_STEPS)

    def begin_window(self, total: int) -> None:
        self._skipped, self._step_length = 0, max(_FITTED_STEPS / total, 1)
        self._sums: torch.Tensor | None = None  # of the squared corrections, and of the steps that they cover

    def add_skipped_step(self) -> None:
        self._skipped += 1

    def add_gap(self, steps: int, correction: torch.Tensor, is_edited: torch.Tensor, level: Level) -> None:
        self.was_edited = is_edited.any() | self.was_edited
        weight = _LEFT * steps * self._step_length**2 * level.noise / (level.signal + level.noise)
        error = weight * correction.float().square().mean()
        sums = torch.stack([error, steps * (~is_edited).any().float()])
        self._sums = sums if self._sums is None else self._sums + sums

    def end_window(self, latents: torch.Tensor) -> None:
        if self._sums is not None:
            error, replayed = self._sums
            error = error * (replayed + _UNREPLAYED * (self._skipped - replayed)) / replayed
            peak = (latents.max().float() - latents.min()).clamp(min=2)  # 2 for pixels from -1 to 1
            self._windows.append(error / peak**2)
            self._sums = None

    def psnr(self) -> float | None:
        """None if no gap was replayed."""
        error = sum(map(float, self._windows)) / max(len(self._windows), 1)
        return -10 * math.log10(error) if 0 < error < math.inf else None
