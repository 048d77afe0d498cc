"""How well `max_error` holds, what it saves over one sparsity for all heads, and what 8 bits add to the error."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mindsd_kit.evaluate.quality.capture import Capture
from mindsd_kit.plan import BlockPlan

LIMITS = (0.05, 0.1)
SLACK, HEADS_WANTED = 1.25, 0.9
_BISECTIONS = 7


@dataclass(frozen=True)
class Held:
    max_error: float
    within: float  # the share of heads whose true error is within SLACK times the limit
    error: float  # the mean over heads
    estimate: float
    work: float
    uniform_sparsity: float  # the highest that keeps HEADS_WANTED of the heads within the same
    uniform_work: float
    worst: float  # the error of the worst head
    tail: float  # the RMS error of a head's worst thousandth of the rows, against its RMS row: the mean over heads


@dataclass(frozen=True)
class EightBits:
    """Errors are means over the heads, but for the worst."""

    alone: float  # with every block kept
    worst: float
    max_error: float
    error_at_full: float  # under that limit; then with the same plan in 8 bits
    error: float
    estimate: float
    work: float
    worst_limited: float


def measure(captures: Sequence[Capture], limit: float) -> Held:
    def within(errors: list[float]) -> float:
        return statistics.fmean(error <= SLACK * limit for error in errors)

    plans = [capture.plan("adaptive", 1, max_error=limit) for capture in captures]
    errors, tails, estimates, work = _by_head(captures, plans, limit)

    low, high, uniform_work = 0.0, 1.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        uniform = _by_head(captures, [capture.plan("adaptive", middle) for capture in captures])
        if within(uniform[0]) >= HEADS_WANTED:
            low, uniform_work = middle, statistics.fmean(uniform[3])
        else:
            high = middle
    means = statistics.fmean(errors), statistics.fmean(estimates), statistics.fmean(work)
    return Held(limit, within(errors), *means, low, uniform_work, max(errors), statistics.fmean(tails))


def measure_eight_bits(captures: Sequence[Capture], limit: float = LIMITS[0]) -> EightBits:
    def rounded(plans: list[BlockPlan]) -> list[BlockPlan]:
        return [replace(plan, precision="8bit") for plan in plans]

    alone = _by_head(captures, rounded([capture.plan("dense", 0) for capture in captures]))[0]
    plans = [capture.plan("adaptive", 1, max_error=limit) for capture in captures]
    errors, _, estimates, work = _by_head(captures, rounded(plans), limit)
    at_full, error, estimate, mean_work = map(
        statistics.fmean, (_by_head(captures, plans, limit)[0], errors, estimates, work)
    )
    return EightBits(statistics.fmean(alone), max(alone), limit, at_full, error, estimate, mean_work, max(errors))


def _by_head(captures: Sequence[Capture], plans: Sequence[BlockPlan], limit: float | None = None) -> list[list[float]]:
    """Errors, tails, estimates and work."""
    results = [capture.judge(plan, limit) for capture, plan in zip(captures, plans, strict=True)]
    return [[value for values in column for value in values] for column in zip(*results, strict=True)]
