"""The configs that `tune` chooses among."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import NamedTuple

from mindsd_kit.config import Config, load_config

Amount = int | str  # a count, or a percentage

_MAX_ERRORS = (0.02, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.3, None)
_SPARSITIES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_FIRST_STEPS = (0, "5%", "10%", "20%", "30%", "40%", "50%", "70%")
_LAST_STEPS = (0, "10%", "25%")
_FIRST_LAYERS = (0, "25%", 1)
_THRESHOLDS = (0.03, 0.05, 0.08, 0.12, 0.2, 0.3)


class Point(NamedTuple):
    """The searched keys. A sparsity of 0 stands for `method: dense`, which leaves only the cache."""

    max_error: float | None = None
    sparsity: float = 0.0
    dense_first_steps: Amount = 0
    dense_last_steps: Amount = 0
    dense_first_layers: Amount = 0
    cache: float | None = None

    def __str__(self) -> str:
        sparse = (
            f"max_error {'off' if self.max_error is None else self.max_error}, sparsity {self.sparsity:g}, "
            f"dense steps {self.dense_first_steps}+{self.dense_last_steps}, dense layers {self.dense_first_layers}"
        )
        return (sparse if self.sparsity else "dense") + ("" if self.cache is None else f", cache {self.cache:g}")


@dataclass(frozen=True)
class Space:
    base: Config  # gives the first point, and the keys that are not searched
    steps: int | None  # None: the step is not known, so step schedules do nothing
    layers: int  # 0: no call can be sparse
    cacheable: bool

    @cached_property
    def start(self) -> Point:
        base = self.base
        steps = (base.dense_first_steps, base.dense_last_steps) if self.steps else (0, 0)
        threshold = base.cache.threshold if base.cache else None
        return Point(base.max_error, base.sparsity, *steps, base.dense_first_layers, threshold)

    @cached_property
    def points(self) -> list[Point]:
        start = self.start
        thresholds = dict.fromkeys((None, start.cache, *_THRESHOLDS) if self.cacheable else (None,))
        cache_only = [Point(cache=threshold) for threshold in thresholds if threshold is not None]
        if not self.layers:
            return cache_only
        ladders: list[Iterable[object]] = [
            dict.fromkeys((*_MAX_ERRORS, start.max_error)),
            dict.fromkeys((*_SPARSITIES, start.sparsity)),
            _distinct((*_FIRST_STEPS, start.dense_first_steps), self.steps),
            _distinct((*_LAST_STEPS, start.dense_last_steps), self.steps),
            _distinct((*_FIRST_LAYERS, start.dense_first_layers), self.layers),
            thresholds,
        ]
        points = map(Point._make, itertools.product(*ladders))
        return [point for point in points if point.sparsity and self._leaves_sparse_calls(point)] + cache_only

    def dense_shares(self, point: Point) -> tuple[float, float, float]:
        """Of the first steps, the last steps and the first layers."""
        steps, layers = self.steps or 1, self.layers or 1
        return (
            _count(point.dense_first_steps, steps) / steps,
            _count(point.dense_last_steps, steps) / steps,
            _count(point.dense_first_layers, layers) / layers,
        )

    def config(self, point: Point) -> Config:
        cache = None if point.cache is None else {"threshold": point.cache}
        dense = {} if point.sparsity else {"method": "dense", "options": {}, "rules": (), "sparsity": Config().sparsity}
        return load_config(self.base, **{**point._asdict(), "cache": cache, **dense})

    def _leaves_sparse_calls(self, point: Point) -> bool:
        first, last, layers = self.dense_shares(point)
        return first + last < 1 and layers < 1


def _count(amount: Amount, total: int) -> int:
    return amount if isinstance(amount, int) else _percent_of(amount, total)


@cache
def _percent_of(percent: str, total: int) -> int:
    return math.ceil(Fraction(percent.removesuffix("%")) * total / 100)


def _distinct(amounts: Iterable[Amount], total: int | None) -> list[Amount]:
    """One amount for each count that they come to. The last one given wins."""
    return list({_count(amount, total): amount for amount in amounts}.values()) if total else [0]
