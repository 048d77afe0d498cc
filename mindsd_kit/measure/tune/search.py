"""Decides which generations to run.

The search explores on its hardest call, picks a finalist, runs that on its other calls, and checks it on calls that it
has never seen. A call that fails the check joins the search, and the next finalist is checked on new ones. Given the
same measurements it takes the same path, so resuming is replaying.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from mindsd_kit.measure.tune.forecast import Belief, processes
from mindsd_kit.measure.tune.space import Point, Space

MIN_BUDGET, MAX_BUDGET = 8, 200
LEAST_SPEED_UP = 1.03  # Less is within the noise of a timing.
_WORTH_TRYING = 0.002  # an expected saving, as a share of the time
_USUAL_CALL_DEVIATION = 1.5  # dB
_DENSE_TIMING_DEVIATION = 0.08  # An error in a call's one dense timing shifts all its speed-ups.

Outcome = Literal["met", "missed", "not_faster", "unconfirmed"]


class Measurement(NamedTuple):
    psnr: float
    seconds: float


class Trial(NamedTuple):
    """One patched generation."""

    point: Point
    call: int
    is_check: bool
    psnr: float
    seconds: float
    dense_seconds: float


# (call, the point or None for dense, whether this is a check). Calls are numbered from 0, without end.
Measure = Callable[[int, Point | None, bool], Measurement]


def search_calls(budget: int) -> int:
    return min(max(budget // 12, 1), 4)


def speed_up(trials: list[Trial]) -> float:
    """Of one point. Checks count alone: they are timed right after dense, and were not chosen for their timing."""
    trials = [trial for trial in trials if trial.is_check] or trials
    # An identical result gained nothing, however lucky its timing.
    seconds = [trial.seconds if trial.psnr < math.inf else trial.dense_seconds for trial in trials]
    return sum(trial.dense_seconds for trial in trials) / sum(seconds)


class Search:
    def __init__(self, space: Space, target: float, budget: int, measure: Measure) -> None:
        self._space, self._target, self._budget, self._measure = space, target, budget, measure
        self._check_calls = min(max(budget // 16, 1), 4)
        self._dense: list[float] = []  # the seconds of each known call
        self._trials: dict[tuple[int, int], Trial] = {}  # by index of the point, and call
        self._ruled_out = np.zeros(len(space.points), dtype=bool)
        self._psnr_process, self._time_process = processes(space)

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def generations(self) -> int:
        return len(self._dense) + len(self._trials)

    def run(self) -> tuple[Outcome, Point | None]:
        points = self._space.points
        start = points.index(self._space.start) if self._space.start in points else len(points) - 1
        for _ in range(search_calls(self._budget)):
            self._try(start, self._new_call(is_check=False))
        while True:
            while self._left() > self._reserve() and (point := self._most_promising()) is not None:
                self._try(point, self._hardest_first()[0])
            if (finalist := self._finalist()) is None:
                return self._give_up(), None
            if self._confirm(finalist):
                return "met", points[finalist]
            self._ruled_out[finalist] = True

    def _left(self) -> int:
        return self._budget - self.generations

    def _round_cost(self) -> int:
        return len(self._dense) + 2 * self._check_calls

    def _reserve(self) -> int:
        """For one finalist and, unless the budget is very small, for another if it fails."""
        return max(self._round_cost(), min(2 * self._round_cost(), self._budget // 2))

    def _new_call(self, is_check: bool) -> int:
        self._dense.append(self._measure(len(self._dense), None, is_check).seconds)
        return len(self._dense) - 1

    def _try(self, index: int, call: int, is_check: bool = False) -> bool:
        if (index, call) not in self._trials:
            point = self._space.points[index]
            self._trials[index, call] = Trial(
                point, call, is_check, *self._measure(call, point, is_check), self._dense[call]
            )
        self._ruled_out[index] = not self._passes(self._trials_of(index))
        return not self._ruled_out[index]

    def _passes(self, trials: list[Trial]) -> bool:
        """A point that never changed the result has skipped nothing."""
        return self._target <= min(trial.psnr for trial in trials) < math.inf

    def _confirm(self, index: int) -> bool:
        if not all(self._try(index, call) for call in self._hardest_first()):
            return False
        for _ in range(min(self._check_calls, self._left() // 2)):
            if not self._try(index, self._new_call(is_check=True), is_check=True):
                return False
        return speed_up(self._trials_of(index)) >= LEAST_SPEED_UP

    def _trials_of(self, index: int) -> list[Trial]:
        return [trial for (point, _), trial in self._trials.items() if point == index]

    def _most_promising(self) -> int | None:
        """The untried point with the largest expected gain over the fastest one that has passed."""
        time, tried = self._log_time(), sorted({index for index, _ in self._trials})
        best = min([0.0, *(time.mean[index] for index in tried if not self._ruled_out[index])])
        gain = time.expected_gain_below(best) * self._chance_on(self._hardest_first()[0])
        gain[tried] = 0
        return int(gain.argmax()) if gain.max() > _WORTH_TRYING else None

    def _finalist(self) -> int | None:
        """The best bet among the points that can still be checked. The last bet is a cautious one."""
        chance = self._chance_on(None) ** self._check_calls
        for call in range(len(self._dense)):
            chance *= self._chance_on(call)
        missing = len(self._dense) - np.bincount([index for index, _ in self._trials], minlength=len(chance))
        chance[self._ruled_out | (missing + 2 > self._left())] = 0
        saving = np.maximum(1 / LEAST_SPEED_UP - np.exp(self._log_time().mean), 0)
        expected = chance * saving
        if expected.max() < _WORTH_TRYING:
            return None
        if self._left() >= 2 * self._round_cost():  # A failure would leave about that much to expect.
            return int((chance * (saving - 0.9 * expected.max())).argmax())
        return int((expected * chance).argmax())

    def _give_up(self) -> Outcome:
        if not self._standing() and self._left() > 0:  # Before saying that the target is out of reach, try the safest.
            hardest = self._hardest_first()[0]
            safety = np.where(self._ruled_out, -np.inf, self._psnr(hardest).mean)
            if np.isfinite(safety.max()):
                self._try(int(safety.argmax()), hardest)
        if any(speed_up(trials) >= LEAST_SPEED_UP for trials in self._standing()):
            return "unconfirmed"
        if self._standing() or all(trial.psnr == math.inf for trial in self.trials):
            return "not_faster"
        return "missed"

    def _standing(self) -> list[list[Trial]]:
        """The trials of each point that has passed wherever it ran."""
        return list(filter(self._passes, map(self._trials_of, {index for index, _ in self._trials})))

    def _hardest_first(self) -> list[int]:
        return sorted(range(len(self._dense)), key=lambda call: self._psnr(call).mean[0])

    def _chance_on(self, call: int | None) -> np.ndarray:
        chance = self._psnr(call).chance_above(self._target)
        for (index, tried_on), trial in self._trials.items():
            if tried_on == call:
                chance[index] = trial.psnr >= self._target
        return chance

    def _psnr(self, call: int | None) -> Belief:
        ceiling = max(self._target + 10, 60)
        seen = {key: min(trial.psnr, ceiling) for key, trial in self._trials.items()}
        # How much calls differ shows in the point that ran on most of them.
        indices = [index for index, _ in seen]
        most = max(indices, key=indices.count)
        scores = np.array([score for (index, _), score in seen.items() if index == most])
        deviation = math.sqrt((_USUAL_CALL_DEVIATION**2 + scores.var() * len(scores)) / len(scores))
        return self._psnr_process.predict(seen, call, deviation)

    def _log_time(self) -> Belief:
        seen = {key: -math.log(speed_up([trial])) for key, trial in self._trials.items()}
        return self._time_process.predict(seen, None, _DENSE_TIMING_DEVIATION)
