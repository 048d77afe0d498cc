"""The configs that `tune` chooses among, as ladders that rise from cautious to aggressive."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from mindsd_kit.cache.placement import planned_steps
from mindsd_kit.config import Config, load_config

Amount = int | str  # a count, or a percentage
Level = dict[str, Any]  # fields of a Point

_MAX_ERRORS = (0.02, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.3, None)
_SPARSITIES = (0.7, 0.8, 0.8, 0.8, 0.8, 0.9, 0.9, 0.95, 0.95)  # the cap that goes with each limit
_FIRST_STEPS = ("70%", "50%", "40%", "30%", "20%", "10%", "5%", 0)
_LAST_STEPS = ("25%", "10%", 0)
_FIRST_LAYERS = ("25%", 1, 0)
_BUDGETS = (0.8, 0.65, 0.5, 0.4, 0.33, 0.25)
_THRESHOLDS = (0.03, 0.05, 0.08, 0.12, 0.2, 0.3)


class Point(NamedTuple):
    """The searched keys. A sparsity of 0 stands for `method: dense`, which leaves the cache and the precision."""

    max_error: float | None = None
    sparsity: float = 0.0
    dense_first_steps: Amount = 0
    dense_last_steps: Amount = 0
    dense_first_layers: Amount = 0
    cache: float | None = None  # its threshold
    cache_budget: float | None = None
    precision: str = "full"

    def __str__(self) -> str:
        parts = ["full attention"]
        if self.sparsity:
            parts = [f"sparsity {self.sparsity:g}", f"max_error {'off' if self.max_error is None else self.max_error}"]
            parts += [f"{key} {amount}" for key, amount in self._asdict().items() if "dense" in key and amount]
        if self.cache is not None:
            parts.append(f"cache threshold {self.cache:g}")
        if self.cache_budget is not None:
            parts.append(f"cache budget {self.cache_budget:.0%}")
        if self.precision != "full":
            parts.append(f"precision {self.precision}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Space:
    base: Config  # gives the first point, the kind of cache, and the keys that are not searched
    steps: int | None  # None: the step is not known, so step schedules do nothing
    layers: int  # 0: no call can be sparse
    cacheable: bool
    has_8bit: bool = False

    @cached_property
    def start(self) -> Point:
        base, cache = self.base, self.base.cache if self.cacheable else None
        steps = (base.dense_first_steps, base.dense_last_steps) if self.steps else (0, 0)
        sparse = (base.max_error, base.sparsity, *steps, base.dense_first_layers)
        gate = (cache.threshold, cache.budget) if cache else (None, None)
        return self._plain(Point(*sparse, *gate, base.precision if self.has_8bit else "full"))

    @cached_property
    def axes(self) -> dict[str, list[Level]]:
        """The levels of each setting, with the start's among them."""
        start = self.start
        gate, values = ("cache_budget", _BUDGETS) if start.cache is None else ("cache", _THRESHOLDS)
        pairs = (*zip(_MAX_ERRORS, _SPARSITIES, strict=True), start[:2])
        axes: dict[str, list[Level]] = {
            "strength": [{"max_error": e, "sparsity": s} for e, s in pairs if s and self.layers]
        }
        for name, amounts, matters in (
            ("precision", ("full", "8bit" if start.precision == "8bit" else "auto"), self.has_8bit),
            (gate, (None, *values), self.cacheable),
            ("dense_first_steps", _FIRST_STEPS, self.steps and self.layers),
            ("dense_first_layers", _FIRST_LAYERS, self.layers),
            ("dense_last_steps", _LAST_STEPS, self.steps and self.layers),
        ):
            axes[name] = [{name: amount} for amount in (*amounts, getattr(start, name)) if matters]
        # Amounts that come to the same count make one level.
        ranked = {name: {self._rank(level): level for level in levels} for name, levels in axes.items() if levels}
        return {name: [levels[rank] for rank in sorted(levels)] for name, levels in ranked.items()}

    def first_ladders(self) -> Iterator[list[Point]]:
        """The main settings rising together; then the cache alone, which wins where sparse attention gains nothing."""
        main = [levels for name, levels in self.axes.items() if name not in ("dense_first_layers", "dense_last_steps")]
        rises = sorted(
            (n / (len(levels) - 1), axis, n) for axis, levels in enumerate(main) for n in range(1, len(levels))
        )
        safest = self.start._replace(**ChainMap(*(levels[0] for levels in main)))
        levels = (main[axis][n] for _, axis, n in rises)
        yield self._ladder(itertools.accumulate(levels, lambda point, level: point._replace(**level), initial=safest))
        yield self._ladder(Point(**level) for name in ("cache", "cache_budget") for level in self.axes.get(name, ()))

    def last_resort(self) -> list[Point]:
        """Every setting at its most cautious."""
        return self._ladder([Point(**ChainMap(*(levels[0] for levels in self.axes.values())))])

    def ladders_from(self, point: Point) -> Iterator[list[Point]]:
        """Each raises one setting: first as the others stand, then with one of them one or two levels lower."""
        for back, eased, raised in itertools.product(range(3), self.axes, self.axes):
            lower = [level for level in self.axes[eased] if self._rank(level, point) < self.aggressiveness(point)]
            if (eased == raised) == (back == 0) and back <= len(lower):
                foot = point._replace(**lower[-back]) if back else point
                higher = (level for level in self.axes[raised] if self._rank(level, point) > self.aggressiveness(point))
                yield self._ladder(foot._replace(**level) for level in higher)

    def aggressiveness(self, point: Point) -> tuple[float, ...]:
        """A point that is nowhere more aggressive than another stays at least as close to the dense result."""
        limit = math.inf if point.max_error is None else point.max_error
        sparse = (limit, point.sparsity, *(1 - share for share in self.dense_shares(point)))
        others = (point.cache or 0, -(point.cache_budget or 2), point.precision != "full")
        return (*(sparse if point.sparsity else (0,) * len(sparse)), *others)

    def dense_shares(self, point: Point) -> tuple[float, ...]:
        """Of the first steps, the last steps and the first layers."""
        totals = (self.steps or 1, self.steps or 1, self.layers or 1)
        return tuple(_count(amount, total) / total for amount, total in zip(point[2:5], totals, strict=True))

    def config(self, point: Point) -> Config:
        keys = point._asdict()
        if budget := keys.pop("cache_budget"):
            keys["cache"] = {"method": "replay", "budget": budget}
        elif point.cache is not None:
            keys["cache"] = {
                "method": self.base.cache.method if self.base.cache else "first_block",
                "threshold": point.cache,
            }
        dense = {} if point.sparsity else {"method": "dense", "options": {}, "rules": (), "sparsity": Config().sparsity}
        return load_config(self.base, **{**keys, **dense})

    def _rank(self, level: Level, point: Point = Point(sparsity=1)) -> tuple[float, ...]:  # noqa: B008
        return self.aggressiveness(point._replace(**level))

    def _ladder(self, points: Iterable[Point]) -> list[Point]:
        return [point for point in dict.fromkeys(map(self._plain, points)) if point != Point()]

    def _plain(self, point: Point) -> Point:
        """One point for all that run alike: without settings that do nothing, and one budget for one set of steps."""
        first, last, layers = self.dense_shares(point)
        if not (point.sparsity and self.layers and first + last < 1 and layers < 1):
            point = Point(*Point()[:5], *point[5:])
        if point.cache_budget is None or self.steps is None:
            return point
        steps, ends = self.steps, [_count(amount, self.steps) for amount in point[2:4]]
        computed = planned_steps(point.cache_budget, steps, *ends)
        budgets = (self.base.cache and self.base.cache.budget, *_BUDGETS)
        alike = next(budget for budget in budgets if budget and planned_steps(budget, steps, *ends) == computed)
        return point._replace(cache_budget=alike if len(computed) < steps else None)


def _count(amount: Amount, total: int) -> int:
    return amount if isinstance(amount, int) else math.ceil(Fraction(amount.removesuffix("%")) * total / 100)
