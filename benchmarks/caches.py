"""The replay cache and `turbo` on whole generations, beside other libraries' caches at equal wall time."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import diffusers
import numpy as np

from mindsd_kit.config import load_config
from mindsd_kit.demo.pipeline import DemoPipeline
from mindsd_kit.evaluate.quality.clips import Outcome, score
from mindsd_kit.evaluate.runner import Runner, TimedRun
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.models import family_of, find_modules
from mindsd_kit.patching import upstream

THIRD = "replay, a third of the passes"
_UNPATCHED = "unpatched"
_FIRST_THRESHOLD, _FACTOR, _MOST_TRIALS = 0.2, 1.5, 5
_DB_WARM_UP = 3  # With its default of eight steps, or of eight blocks, DBCache could not get as fast on a small model.

Setting = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class Trial(Outcome):
    passes: float  # that ran every block, as a share of the unpatched ones


@dataclass(frozen=True)
class Rival:
    name: str
    trials: list[Trial]
    psnr: float | None  # at the speed of `THIRD`


@dataclass(frozen=True)
class Caches:
    ours: list[Trial]
    rivals: list[Rival]
    notes: list[str]


class _Run(NamedTuple):
    seconds: float
    psnr: float
    passes: int


class _Contest:
    """Every setting runs one call before any runs the next, so that a busy spell slows all of them alike."""

    def __init__(self, runner: Runner, say: Callable[[str], None]) -> None:
        self._runner, self._say = runner, say
        self._references: list[tuple[PipelineCall, TimedRun]] = []
        self._runs: dict[str, list[_Run]] = {_UNPATCHED: []}

    def add_call(self, call: PipelineCall) -> None:
        generation, passes = self._generate(_UNPATCHED, contextlib.nullcontext, call)
        self._references.append((call, generation))
        self._runs[_UNPATCHED].append(_Run(generation.seconds.denoising, math.inf, passes))

    def trial(self, name: str, setting: Setting) -> Trial:
        """Over the calls so far. Those that it has run already are not run again."""
        runs, dense = self._runs.setdefault(name, []), self._runs[_UNPATCHED]
        for call, reference in self._references[len(runs) :]:
            generation, passes = self._generate(name, setting, call)
            runs.append(_Run(generation.seconds.denoising, score(generation, reference), passes))
        scores = [run.psnr for run in runs]
        speed_up = sum(run.seconds for run in dense) / sum(run.seconds for run in runs)
        share = sum(run.passes for run in runs) / sum(run.passes for run in dense)
        return Trial(name, speed_up, statistics.fmean(scores), min(scores), share)

    def _generate(self, name: str, setting: Setting, call: PipelineCall) -> tuple[TimedRun, int]:
        self._say(f"Seed {call.seed}: {name}")
        passes: list[None] = []
        with contextlib.ExitStack() as stack:
            for model in self._runner.models:
                family = family_of(model)
                assert family is not None
                last = list(find_modules(model, family.self_attention))[-1]
                stack.enter_context(last.register_forward_hook(lambda *_: passes.append(None)))
            stack.enter_context(setting())
            return self._runner.generate(call), len(passes)


def measure(runner: Runner, calls: Sequence[PipelineCall], say: Callable[[str], None]) -> Caches:
    configs = {THIRD: load_config("dense", cache={"method": "replay", "budget": 1 / 3}), "turbo": load_config("turbo")}
    others = {"FirstBlockCache": _first_block_cache, "DBCache": _db_cache}
    thresholds = {name: [_FIRST_THRESHOLD] for name in others}
    contest, rivals, notes = _Contest(runner, say), {}, []
    with runner.borrowed():
        with runner.patched(load_config("turbo", dense_first_steps=0)):
            runner.warm_up(calls[0], passes=1)
        for call in calls:
            contest.add_call(call)
            ours = [contest.trial(name, functools.partial(runner.patched, each)) for name, each in configs.items()]
            for name, enabled in list(others.items()):
                try:
                    rivals[name] = _match(contest, name, functools.partial(enabled, runner), thresholds[name], ours[0])
                except (ImportError, ValueError) as error:
                    notes.append(f"{name} did not run: {error}")
                    del others[name]
    return Caches(ours, [rivals[name] for name in others], notes)


def psnr_at(trials: Sequence[Outcome], speed_up: float) -> float | None:
    """Between the trials on either side. If all are slower, the fastest counts, which favours them."""
    ordered = sorted(trials, key=lambda trial: trial.speed_up)
    if speed_up < ordered[0].speed_up:
        return None
    speeds = [math.log(trial.speed_up) for trial in ordered]
    return float(np.interp(math.log(speed_up), speeds, [trial.psnr for trial in ordered]))


def _match(
    contest: _Contest, name: str, enabled: Callable[[float], Any], thresholds: list[float], ours: Trial
) -> Rival:
    """Adds to `thresholds` until one is slower than `ours` and another is faster."""
    while True:
        trials = [contest.trial(f"{name} at threshold {x:.2g}", functools.partial(enabled, x)) for x in thresholds]
        are_slower = {trial.speed_up < ours.speed_up for trial in trials}
        if len(are_slower) == 2 or len(thresholds) == _MOST_TRIALS:
            return Rival(name, trials, psnr_at(trials, ours.speed_up))
        thresholds.append(thresholds[-1] * _FACTOR if True in are_slower else thresholds[0] / _FACTOR)
        thresholds.sort()


@contextlib.contextmanager
def _first_block_cache(runner: Runner, threshold: float) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for model in runner.models:
            if not hasattr(model, "enable_cache"):
                raise ValueError(f"it does not support {type(model).__name__}")
            model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
            stack.callback(upstream.forget_listed_hooks, model)
            stack.callback(model.disable_cache)
            upstream.forget_listed_hooks(model)
        yield


@contextlib.contextmanager
def _db_cache(runner: Runner, threshold: float) -> Iterator[None]:
    if not find_spec("cache_dit"):
        raise ImportError("pip install cache-dit")
    import cache_dit

    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1, max_warmup_steps=_DB_WARM_UP, residual_diff_threshold=threshold
    )
    target = runner.pipe
    if isinstance(target, DemoPipeline):  # cache-dit knows pipelines by their names.
        (model,) = runner.models
        pattern = cache_dit.ForwardPattern.Pattern_2
        target = cache_dit.BlockAdapter(pipe=target, transformer=model, blocks=model.blocks, forward_pattern=pattern)
    cache_dit.enable_cache(target, cache_config=config)
    try:
        yield
    finally:
        cache_dit.disable_cache(target)
