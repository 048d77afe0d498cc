"""How well `max_error` holds, and what it saves over one sparsity for all heads."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from mindsd_kit.measure.quality.capture import Capture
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


def measure(captures: Sequence[Capture], limit: float) -> Held:
    def outcome(plans: list[BlockPlan]) -> tuple[float, float, float]:
        errors = [error for capture, plan in zip(captures, plans, strict=True) for error in capture.errors(plan)]
        within = statistics.fmean(error <= SLACK * limit for error in errors)
        return within, statistics.fmean(errors), statistics.fmean(map(Capture.work, captures, plans))

    plans = [capture.plan("adaptive", 1, max_error=limit) for capture in captures]
    within, error, work = outcome(plans)
    estimate = statistics.fmean(float(plan.error.mean()) for plan in plans if plan.error is not None)

    low, high, uniform_work = 0.0, 1.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        share, _, spent = outcome([capture.plan("adaptive", middle) for capture in captures])
        low, high, uniform_work = (middle, high, spent) if share >= HEADS_WANTED else (low, middle, uniform_work)
    return Held(limit, within, error, estimate, work, low, uniform_work)
