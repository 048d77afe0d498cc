"""Decides which generations to run.

The search bisects ladders of configs on its hardest call, runs the fastest that passed on its other calls, and checks
that on calls that it has never seen. Given the same measurements it takes the same path, so resuming is replaying.
"""

import math
import operator
import statistics
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from mindsd_kit.evaluate.tune.space import Point, Space

MIN_BUDGET, MAX_BUDGET = 8, 200
LEAST_SPEED_UP = 1.03  # Less is within the noise of a timing.
CAUTION = 3  # dB to spare for a finalist that the budget could not replace; less once several calls have been seen

Outcome = Literal["met", "missed", "not_faster", "unconfirmed"]


class Measurement(NamedTuple):
    psnr: float
    seconds: float  # NaN if it was timed with other libraries or threads
    spread: tuple[float, float] = (1, 1)  # the lowest and highest likely time, as factors


class Trial(NamedTuple):
    """One patched generation."""

    point: Point
    call: int
    is_check: bool
    psnr: float
    seconds: float
    dense_seconds: float
    spread: tuple[float, float]  # of the speed-up


# (call, the point or None for dense, whether this is a check, whether a time is needed). Calls count from 0.
Measure = Callable[[int, Point | None, bool, bool], Measurement]


def search_calls(budget: int) -> int:
    return min(max(budget // 12, 1), 4)


def speed_up(trials: list[Trial]) -> float:
    """Of one point. Checks count alone, as they were not chosen for their timing."""
    trials = [trial for trial in trials if trial.is_check] or trials
    # An identical result gained nothing, however lucky its timing.
    return statistics.median(trial.dense_seconds / trial.seconds if trial.psnr < math.inf else 1 for trial in trials)


class Search:
    def __init__(self, space: Space, target: float, budget: int, measure: Measure) -> None:
        self._space, self._target, self._budget, self._measure = space, target, budget, measure
        self._check_calls = min(max(budget // 16, 1), 4)
        self._dense: list[Measurement] = []  # of each known call
        self._trials: dict[tuple[Point, int], Trial] = {}
        self._reserve = 0  # generations that exploring must leave
        self.hardest = 0  # the call on which configs are compared
        self.bar = target  # the PSNR that a finalist needs there

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def generations(self) -> int:
        return len(self._dense) + len(self._trials)

    def run(self, known: Callable[[int], Iterable[Point]] = lambda _: ()) -> tuple[Outcome, Point | None]:
        """`known` gives the points that another release's search has measured on a call."""
        start = self._space.start if self._space.start != Point() else next(self._space.first_ladders())[-1]
        firsts = [self._try(start, self._new_call(is_check=False)) for _ in range(search_calls(self._budget))]
        self.hardest = min(firsts, key=lambda trial: trial.psnr).call
        while True:
            final = len(self._dense) - 1 + 2 * self._check_calls
            is_last = self._left() <= 3 * final + 3
            self._reserve = final if is_last else 2 * final + 3
            self.bar = self._target + self._shortfall() + is_last * CAUTION / math.sqrt(len(self._dense))
            self._explore(known(self.hardest))
            if (finalist := self._finalist()) is None:
                return self._give_up(), None
            if self._confirm(finalist):
                return ("met", finalist) if speed_up(self._of(finalist)) >= LEAST_SPEED_UP else ("not_faster", None)

    def _left(self) -> int:
        return self._budget - self.generations

    def _new_call(self, is_check: bool) -> int:
        self._dense.append(self._measure(len(self._dense), None, is_check, True))
        return len(self._dense) - 1

    def _try(self, point: Point, call: int, is_check: bool = False, timed: bool = False) -> Trial:
        trial = self._trials.get((point, call))
        if trial is None or (timed and math.isnan(trial.seconds)):
            (psnr, seconds, (low, high)), dense = self._measure(call, point, is_check, timed), self._dense[call]
            spread = (dense.spread[0] / high, dense.spread[1] / low)
            trial = self._trials[point, call] = Trial(point, call, is_check, psnr, seconds, dense.seconds, spread)
        return trial

    def _of(self, point: Point) -> list[Trial]:
        return [trial for trial in self.trials if trial.point == point]

    def _compared(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.call == self.hardest]

    def _shortfall(self) -> float:
        """The most by which a config has scored lower on another call than on the hardest."""
        finite = (trial for trial in self._compared() if trial.psnr < math.inf)
        return max((trial.psnr - other.psnr for trial in finite for other in self._of(trial.point)), default=0)

    def _explore(self, known: Iterable[Point]) -> None:
        ladders = list(self._space.first_ladders())
        if speed_up(self.trials[:1]) < 1:  # The start loses time, so a small budget is better spent on the cache alone.
            ladders.reverse()
        for ladder in (*([point] for point in known), *ladders):
            self._bisect(ladder)
        if not self._leaders():
            self._bisect(self._space.last_resort())
        climbed = set()
        # The fastest with dense attention would hide sparse ones that are a few levels from overtaking it.
        while tops := [trial.point for trial in self._leaders() if trial.point not in climbed]:
            climbed.add(tops[0])
            for ladder in self._space.ladders_from(tops[0]):
                self._bisect(ladder, first=0)
                if tops[0] not in (trial.point for trial in self._leaders()):
                    break

    def _leaders(self) -> list[Trial]:
        """The fastest that passed with sparse attention, and the fastest without."""
        passed = self._standing(self.bar)
        groups = ([trial for trial in passed if bool(trial.point.sparsity) == sparse] for sparse in (True, False))
        seconds = operator.attrgetter("seconds")
        return sorted((min(group, key=seconds) for group in groups if group), key=seconds)

    def _bisect(self, ladder: list[Point], first: int | None = None) -> None:
        """Runs the highest level that passes."""
        low, high = 0, len(ladder)
        while low < high and self._left() > self._reserve:
            middle, first = (low + high) // 2 if first is None else first, None
            low, high = (middle + 1, high) if self._passes(ladder[middle]) else (low, middle)

    def _passes(self, point: Point) -> bool:
        aggressiveness = self._space.aggressiveness
        failed = (trial.point for trial in self._compared() if trial.psnr < self.bar)
        if any(all(map(operator.le, aggressiveness(other), aggressiveness(point))) for other in failed):
            return False
        return self._try(point, self.hardest).psnr >= self.bar

    def _standing(self, bar: float) -> list[Trial]:
        """On the hardest call, the trials of the points that skipped something there and never missed the target."""
        passed = (trial.point for trial in self._compared() if bar <= trial.psnr < math.inf)
        points = [point for point in passed if all(each.psnr >= self._target for each in self._of(point))]
        return [self._try(point, self.hardest, timed=True) for point in points]

    def _finalist(self) -> Point | None:
        """The fastest at the bar, or else the closest to it. Either way no other trial is both faster and better."""
        standing = self._standing(self._target + self._shortfall())
        gaining = [trial for trial in standing if speed_up([trial]) >= LEAST_SPEED_UP]
        best = max(gaining, key=lambda trial: (min(trial.psnr, self.bar), -trial.seconds, trial.psnr), default=None)
        return best.point if best and len(self._dense) - len(self._of(best.point)) + 2 <= self._left() else None

    def _confirm(self, point: Point) -> bool:
        # A call that has just failed a finalist is the likeliest to fail this one.
        if any(self._try(point, call, timed=True).psnr < self._target for call in reversed(range(len(self._dense)))):
            return False
        for done in range(self._check_calls + 2):  # Two more outvote a disturbed timing, which would waste the search.
            if self._left() < 2 or (done >= self._check_calls and speed_up(self._of(point)) >= LEAST_SPEED_UP):
                break
            if self._try(point, self._new_call(is_check=True), True, True).psnr < self._target:
                return False
        return True

    def _give_up(self) -> Outcome:
        passed = [trial for trial in self._compared() if self._target <= trial.psnr < math.inf]
        if any(not speed_up([trial]) < LEAST_SPEED_UP for trial in passed):  # It may be untimed.
            return "unconfirmed"
        return "not_faster" if passed or all(trial.psnr == math.inf for trial in self.trials) else "missed"
