"""Each method's error against its arithmetic and its time, on captured calls."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mindsd_kit.evaluate.quality.capture import Capture
from mindsd_kit.kernels.dense.execute import padded_dense_attention
from mindsd_kit.kernels.profile.clock import timed
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.request import Earlier

RAINFUSION, ADAPTIVE = "rainfusion", "adaptive"
# A protected first frame would be forced on some methods and not on others.
UNPROTECTED = {"protect_first_frame": False}


@dataclass(frozen=True)
class MethodVariant:
    name: str
    sparsities: tuple[float, ...]
    method: str = ADAPTIVE
    arguments: Mapping[str, Any] = field(default_factory=dict)
    reuses: bool = False


VARIANTS = (
    MethodVariant(RAINFUSION, (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.3), RAINFUSION, {"options": UNPROTECTED}),
    MethodVariant(ADAPTIVE, (0.9, 0.8, 0.7)),
    MethodVariant("adaptive, order of the step before", (0.9, 0.8, 0.7), reuses=True),
    MethodVariant("adaptive, blocks of 128", (0.9, 0.8, 0.7), arguments={"block_size": (128, 128)}),
    MethodVariant("adaptive, window order", (0.9, 0.8, 0.7), arguments={"options": {"order": "window"}}),
)


@dataclass
class CurvePoint:
    """Means over the calls. Times are shares of dense attention's."""

    method: str
    sparsity: float
    work: float
    error: float
    time: float  # with planning
    planning: float
    # The error as a share of rainfusion's, where that has been measured on both sides.
    at_equal_work: float | None = None
    at_equal_time: float | None = None


def measure(captures: Sequence[Capture], repeats: int) -> list[CurvePoint]:
    has_steps = all(capture.step_before is not None for capture in captures)
    cases = [(each, sparsity) for each in VARIANTS if has_steps or not each.reuses for sparsity in each.sparsities]
    by_call = np.array([_measure_call(capture, cases, repeats) for capture in captures])
    points = [
        CurvePoint(variant.name, sparsity, *map(float, means))
        for (variant, sparsity), means in zip(cases, by_call.mean(axis=0), strict=True)
    ]
    for point in points:
        if point.method != RAINFUSION:
            point.at_equal_work, point.at_equal_time = (_share(point, points, cost) for cost in ("work", "time"))
    return points


def _measure_call(capture: Capture, cases: list[tuple[MethodVariant, float]], repeats: int) -> list[tuple[float, ...]]:
    """Work, error, time and planning time of each case. Each round runs them all, and dense attention."""
    q, k, v, before = capture.q, capture.k, capture.v, capture.step_before
    earlier = None if before is None else Earlier(before.plan(ADAPTIVE, 1).orders(q, k))

    def plan(variant: MethodVariant, sparsity: float) -> BlockPlan:
        return capture.plan(variant.method, sparsity, earlier=earlier if variant.reuses else None, **variant.arguments)

    plans = [plan(*case) for case in cases]
    qualities = [(capture.work(each), statistics.fmean(capture.errors(each))) for each in plans]
    dense, rounds = [], []
    for _ in range(repeats):
        dense.append(timed(q.device, padded_dense_attention, q, k, v, capture.scale, capture.layout.key_mask))
        planning = [timed(q.device, plan, *case) for case in cases]
        rounds.append(
            [
                (ahead + timed(q.device, capture.attend, each), ahead)
                for ahead, each in zip(planning, plans, strict=True)
            ]
        )
    times = np.median(rounds, axis=0) / statistics.median(dense)
    return [(*quality, *shares) for quality, shares in zip(qualities, times, strict=True)]


def rainfusion_at(points: Sequence[CurvePoint], cost: str, spent: float, wanted: str) -> float | None:
    """rainfusion's `wanted` field where its `cost` field is `spent`, between the two nearest measurements."""
    costs, values = np.array(sorted((getattr(p, cost), getattr(p, wanted)) for p in points if p.method == RAINFUSION)).T
    if not costs[0] <= spent <= costs[-1] or values.min() <= 0:
        return None
    return float(np.exp(np.interp(spent, costs, np.log(values))))


def _share(point: CurvePoint, points: Sequence[CurvePoint], cost: str) -> float | None:
    theirs = rainfusion_at(points, cost, getattr(point, cost), "error")
    return theirs and point.error / theirs
