"""Runs the generations that the search asks for, unless an earlier run already did."""

import contextlib
import math
from collections.abc import Callable, Iterator
from datetime import timedelta

from mindsd_kit.config import Config, load_config
from mindsd_kit.errors import ConfigError
from mindsd_kit.evaluate import fidelity
from mindsd_kit.evaluate.pass_times import Passes, estimate
from mindsd_kit.evaluate.runner import Runner, TimedRun, require_finite
from mindsd_kit.evaluate.tune.calls import name_of
from mindsd_kit.evaluate.tune.search import Measurement
from mindsd_kit.evaluate.tune.space import Point, Space
from mindsd_kit.evaluate.tune.state import SearchState
from mindsd_kit.evaluate.wording import counted, decibels
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.models import family_of
from mindsd_kit.sparse.schedule import MIN_STEPS_TO_CACHE

_NOTHING_DENSE = {"dense_first_steps": 0, "dense_last_steps": 0, "dense_first_layers": 0}


def find_space(runner: Runner, base: Config, calls: list[PipelineCall]) -> tuple[Space, list[str]]:
    """What can be searched on this pipeline, and notes on what cannot. A call that it refuses fails here, early."""
    has_family = any(map(family_of, runner.models))
    given = base
    if not has_family:
        base = load_config(base, method="dense", options={}, rules=())
    with runner.patched(base):  # The config as it was given must suit the pipeline.
        pass
    layers: list[int] = []
    precision = "auto" if base.precision == "full" else base.precision
    with runner.patched(load_config(base, **_NOTHING_DENSE, cache=None, rules=(), precision=precision)) as patch:
        patch.listener = lambda call: layers.append(call.layer.total or 1)
        for call in calls:
            runner.warm_up(call, passes=0 if layers else 1)
        report, steps = patch.report(), patch.step.total if patch.step else None
    cache, no_cache = base.cache.model_dump() if base.cache else {"method": "replay"}, None
    try:
        with runner.patched(load_config(base, cache=cache)):
            if cache["method"] == "replay" and steps is not None and steps < MIN_STEPS_TO_CACHE:
                no_cache = f"a schedule of {counted(steps, 'step')} is too short"
    except ConfigError as error:
        no_cache = str(error).partition(";")[0].removeprefix("cache: ")
    has_8bit = report.precision != "full"
    why_dense = report.why_dense() if has_family else "a model of no known family"
    notes = [
        *report.notes,
        *[f"attention cannot be sparse here, because of: {why_dense}"] * (not layers),
        *[f"the cache was not searched ({no_cache})"] * bool(no_cache),
        *["the precision was not searched (no kernel gains by 8 bits here)"] * (not has_8bit),
    ]
    return Space(given, steps, max(layers, default=0), not no_cache, has_8bit), notes


class Trials:
    def __init__(
        self,
        runner: Runner,
        space: Space,
        calls: Iterator[PipelineCall],
        state: SearchState,
        budget: int,
        progress: Callable[[str], None],
    ) -> None:
        self._runner, self._space, self._upcoming, self._state = runner, space, calls, state
        self._budget, self._progress = budget, progress
        self._warm: set[object] = set()
        self._dense_passes: list[Passes] = []
        self._done: dict[tuple[int, Point | None], Measurement] = {}
        self._started, self._run_here = runner.clock(), 0
        self.calls: list[PipelineCall] = []

    def measure(self, number: int, point: Point | None, is_check: bool, timed: bool) -> Measurement:
        if number == len(self.calls):
            self.calls.append(next(self._upcoming))
        call = self.calls[number]
        measurement, remark = self._state.get(name_of(call), point), "from the earlier run"
        if measurement is None or (timed and math.isnan(measurement.seconds)):
            measurement = self._dense(call) if point is None else self._patched(call, point)
            self._state.add(name_of(call), point, measurement)
            self._run_here += 1
            each = (self._runner.clock() - self._started) / self._run_here
            remark = f"up to {timedelta(seconds=round(each * max(self._budget - len(self._done) - 1, 0)))} left"
        self._done[number, point] = measurement
        dense_seconds = self._done[number, None].seconds
        gain = "not timed" if math.isnan(measurement.seconds) else f"{dense_seconds / measurement.seconds:.2f}×"
        found = f"{point}: {decibels(measurement.psnr)}, {gain}" if point else f"original: {dense_seconds:.1f} s"
        stage = "Checking" if is_check else "Searching"
        self._progress(f"[{len(self._done)}/{self._budget}] {stage} on example {number + 1}, {found} ({remark})")
        return measurement

    def _dense(self, call: PipelineCall) -> Measurement:
        dense = self._generate(call, Point())
        self._state.add_reference(name_of(call), dense.pixels)
        self._dense_passes.append(dense.passes)
        return _measurement(math.inf, dense, self._dense_passes)

    def _patched(self, call: PipelineCall, point: Point) -> Measurement:
        if (reference := self._state.reference(name_of(call))) is None:
            self._progress("A saved dense result is missing or damaged, so it is generated again")
            reference = self._generate(call, Point()).pixels
            self._state.add_reference(name_of(call), reference)
        patched = self._generate(call, point)
        return _measurement(fidelity.psnr(patched.pixels, reference), patched, [])

    def _generate(self, call: PipelineCall, point: Point) -> TimedRun:
        # Kernels are compiled for each size and kind of config, and a short schedule has too few passes to hide it.
        size = [(name, value) for name, value in call.summary().items() if name != "seed" and type(value) is not str]
        kind = (*size, point.sparsity > 0, point.max_error is None, point.cache, point.precision, point == Point())
        if kind not in self._warm:
            with self._under(point._replace(dense_first_steps=0, dense_last_steps=0)):
                passes = self._runner.warm_up(call)
            self._dense_passes += [passes] * (point == Point())
            self._warm.add(kind)
        with self._under(point):
            return require_finite(self._runner.generate(call), "dense" if point == Point() else "patched")

    def _under(self, point: Point) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if point == Point() else self._runner.patched(self._space.config(point))


def _measurement(psnr: float, generation: TimedRun, other_times: list[Passes]) -> Measurement:
    seconds, low, high = estimate(generation.passes, generation.seconds.denoising, other_times)
    return Measurement(psnr, seconds, (low / seconds, high / seconds))
