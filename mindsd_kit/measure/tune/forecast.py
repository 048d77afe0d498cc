"""Predicts the PSNR and the time of untried configs from the tried ones, with two Gaussian processes.

A budget buys a few dozen generations, and there are thousands of configs. So the prior is not flat: it is the mean and
covariance of many made-up models, in which more skipping is faster and worse by widely varying amounts. A smooth term
lets the measurements overrule all of them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mindsd_kit.measure.tune.space import Space

_MADE_UP_MODELS = 96
_NO_LIMIT = 1.0  # as a max_error

Observations = Mapping[tuple[int, int], float]  # (index of the point, call) → value


class Belief(NamedTuple):
    """A normal distribution for each point."""

    mean: np.ndarray
    deviation: np.ndarray

    def chance_above(self, level: float) -> np.ndarray:
        # The logistic curve is within 0.01 of the normal one.
        return 0.5 + 0.5 * np.tanh(0.851 * (self.mean - level) / self.deviation)

    def expected_gain_below(self, level: float) -> np.ndarray:
        return self.deviation * np.logaddexp(0, 1.702 * (level - self.mean) / self.deviation) / 1.702


class Process:
    """One quantity: what the config does, plus an offset for each call, plus noise."""

    def __init__(self, samples: np.ndarray, places: np.ndarray, smooth: float, noise: float) -> None:
        self._mean = samples.mean(axis=1)
        self._factors = (samples - self._mean[:, None]) / math.sqrt(samples.shape[1])
        self._variance = (self._factors**2).sum(axis=1) + smooth**2
        self._places, self._smooth, self._noise = places, smooth, noise
        self._columns: dict[int, np.ndarray] = {}

    def predict(self, seen: Observations, call: int | None, call_deviation: float) -> Belief:
        """What one more generation would show. A call of None is one that has not been seen."""
        variance = self._variance + call_deviation**2 + self._noise**2
        if not seen:
            return Belief(self._mean, np.sqrt(variance))
        points, calls = np.array(list(seen)).T
        across = np.stack([self._covariance_with(point) for point in points], axis=1)
        among = across[points] + call_deviation**2 * (calls[:, None] == calls) + self._noise**2 * np.eye(len(seen))
        across += call_deviation**2 * (calls == call)
        weights = across @ np.linalg.inv(among)
        mean = self._mean + weights @ (np.array(list(seen.values())) - self._mean[points])
        return Belief(mean, np.sqrt(variance - np.einsum("ij,ij->i", weights, across)))

    def _covariance_with(self, point: int) -> np.ndarray:
        if point not in self._columns:
            nearness = np.exp(-0.5 * ((self._places - self._places[point]) ** 2).sum(axis=1))
            self._columns[point] = self._factors @ self._factors[point] + self._smooth**2 * nearness
        return self._columns[point]


def _limit(max_error: float | None) -> float:
    return _NO_LIMIT if max_error is None else max(max_error, 0.005)


def processes(space: Space) -> tuple[Process, Process]:
    """For PSNR in dB, and for the logarithm of the time as a share of dense."""
    rows = [(_limit(p.max_error), min(p.sparsity, 0.99), p.cache or 0, *space.dense_shares(p)) for p in space.points]
    limit, sparsity, threshold, first, last, layers = np.array(rows).T[..., None]
    random = np.random.RandomState(0)

    def between(low: float, high: float) -> np.ndarray:
        return np.exp(random.uniform(math.log(low), math.log(high), _MADE_UP_MODELS))

    # The error grows as a power of skipped over kept, and the limit lowers the sparsity until it is met.
    scale, power = between(0.02, 0.2), between(0.5, 1)
    odds = np.minimum(sparsity / (1 - sparsity), (limit / scale) ** (1 / power))
    skipped, error = odds / (1 + odds), scale * odds**power
    # Early steps settle the picture, so their errors may count for much more.
    decay = between(0.5, 8)
    harm = (np.exp(-decay * first) - np.exp(-decay * (1 - last))) / -np.expm1(-decay)
    harm *= (1 - layers) ** between(0.5, 3) * (1 - last) ** between(0.1, 4)
    cached = 0.8 * threshold**2 / (threshold**2 + between(0.04, 0.4) ** 2)
    amplitude = np.hypot(between(0.05, 1) * error * harm ** between(0.5, 1), between(0.02, 0.4) * cached)
    psnr = -20 * np.log10(amplitude + 1e-3)

    planning = between(0.03, 0.5) + between(0.01, 0.15) * (limit < _NO_LIMIT)
    saved = between(0.2, 0.9) * (1 - first - last) * (1 - layers) * (skipped - planning * (sparsity > 0))
    log_time = np.log((1 - saved) * (1 - cached))

    places = np.hstack(
        [np.log(limit) / 2, np.log(1 - sparsity) / 1.5, np.sqrt(threshold) * 5, first * 3, last * 3, layers * 3]
    )
    return Process(psnr, places, smooth=2.0, noise=0.5), Process(log_time, places, smooth=0.04, noise=0.03)
