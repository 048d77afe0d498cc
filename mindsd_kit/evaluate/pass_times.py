"""Estimates the time of denoising from its passes through the model, so that a few disturbed ones do not count."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

WIDE = 1.25  # A range whose ends differ by more than this factor gets a warning.
_QUARTILES = (0.25, 0.5, 0.75)


class Kind(NamedTuple):
    """Passes of one kind do the same work."""

    model: int
    shapes: Hashable
    sparse_calls: int
    dense_calls: int
    details: Hashable


Passes = dict[Kind, list[float]]  # the seconds of each


class TimeEstimate(NamedTuple):
    seconds: float
    low: float  # with every pass at the lower quartile of its kind
    high: float


def estimate(passes: Passes, wall_seconds: float, other_times: Sequence[Passes] = ()) -> TimeEstimate:
    """Each pass counts as the median of its kind, and the time between passes as it was.

    A busy machine can slow a whole generation, but never speeds one up. So where the same kind of pass was also timed
    at `other_times`, the lowest median counts.
    """
    total = np.full(3, wall_seconds - sum(map(sum, passes.values())), dtype=float)
    for kind, seconds in passes.items():
        low, median, high = np.quantile(seconds, _QUARTILES)
        median = min([median, *(np.median(other[kind]) for other in other_times if kind in other)])
        total += len(seconds) * np.array([median, min(low, median), high])
    return TimeEstimate(*total.tolist())


class Summary(NamedTuple):
    kind: str  # dense, sparse or cached
    passes: int
    lower_quartile: float
    median: float
    upper_quartile: float


def summarise(passes: Passes) -> list[Summary]:
    """For a reader, who need not see the finer kinds apart."""
    merged: dict[str, list[float]] = defaultdict(list)
    for kind, seconds in passes.items():
        is_cached = _calls(kind) < _whole(kind, passes)
        merged["cached" if is_cached else "sparse" if kind.sparse_calls else "dense"] += seconds
    return [Summary(name, len(each), *np.quantile(each, _QUARTILES).tolist()) for name, each in merged.items()]


def ceiling(dense: Passes, passes: Passes, attention_share: float) -> float:
    """The speed-up if sparse calls and cached passes took no time. Infinite if the passes differ in size."""
    if len({kind.shapes for kind in dense}) > 2:  # Two guidance branches may differ by their prompts.
        return math.inf
    computed = [kind for kind in passes if _calls(kind) == _whole(kind, passes) > 0]
    left = sum(len(passes[kind]) * (1 - attention_share * kind.sparse_calls / _calls(kind)) for kind in computed)
    return sum(map(len, dense.values())) / left if left else math.inf


def _calls(kind: Kind) -> int:
    return kind.sparse_calls + kind.dense_calls


def _whole(kind: Kind, passes: Passes) -> int:
    """The self-attention calls in a pass of this model that runs all its blocks."""
    return max(_calls(other) for other in passes if other.model == kind.model)


def speed_up_range(dense: TimeEstimate, patched: TimeEstimate) -> tuple[float, float]:
    return dense.low / patched.high, dense.high / patched.low


def spread_warning(low: float, high: float) -> list[str]:
    advice = "the same work took very different times, so measure again on an idle machine"
    return [f"the speed-up lies anywhere from {low:.2f}× to {high:.2f}×: {advice}"] * (high > WIDE * low)
