"""A cheap stand-in for generating: formulas for time and PSNR."""

import itertools
import math
import random
import zlib
from collections import ChainMap
from dataclasses import dataclass, field

from mindsd_kit.evaluate.tune.search import Measurement
from mindsd_kit.evaluate.tune.space import Point


@dataclass
class MadeUpModel:
    space: object
    attention: float = 0.7  # its share of the time
    planning: float = 0.1  # as a share of dense attention
    fragility: float = 1.0
    cache_harm: float = 1.0
    rounding: float = 0.01  # the error of 8 bits
    offsets: tuple[float, ...] = (0.0,)  # dB for each call, in a cycle
    jitter: float = 0.0
    log: list = field(default_factory=list)

    def truth(self, point):
        first, last, layers = self.space.dense_shares(point)
        skipped = min(point.sparsity, 1 - math.exp(-9 * (1 if point.max_error is None else point.max_error)))
        error = -math.log(1 - skipped) / 9
        weight = ((1 - first) ** 4 - last**4 + 0.2 * (1 - first - last) * (last == 0)) * (1 - layers)
        cached = min(0.6, max(0, 3 * ((point.cache or 0) - 0.04))) + 1 - (point.cache_budget or 1)
        square = weight * (0.3 * self.fragility * error) ** 2 + (0.25 * self.cache_harm * cached**1.5) ** 2
        saved = self.attention * (1 - first - last) * (1 - layers) * (skipped - self.planning) * (point.sparsity > 0)
        if point.precision != "full":
            square, saved = square + self.rounding**2, saved + 0.3 * (self.attention - saved)
        return Measurement(-10 * math.log10(square) if square else math.inf, (1 - saved) * (1 - cached))

    def __call__(self, call, point, is_check, timed=False):
        self.log.append((call, point, is_check))
        psnr, seconds = (math.inf, 1.0) if point is None else self.truth(point)[:2]
        noise = random.Random(zlib.crc32(repr((call, point)).encode()))
        psnr += self.offsets[call % len(self.offsets)] + noise.gauss(0, 10 * self.jitter)
        return Measurement(psnr, seconds * math.exp(noise.gauss(0, self.jitter)))

    def best_seconds(self, psnr):
        return min(found.seconds for found in map(self.truth, every_point(self.space)) if found.psnr >= psnr)


def every_point(space):
    """Every combination of the levels, with sparse attention and without."""
    levels = (dict(ChainMap(*each)) for each in itertools.product(*space.axes.values()))
    points = (space._plain(Point(**{**level, **dense})) for level in levels for dense in ({}, {"sparsity": 0}))
    return set(points) - {Point()}
