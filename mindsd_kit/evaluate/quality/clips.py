"""Whole generations under each config, beside the dense ones of the same seeds."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mindsd_kit.config import Config, load_config
from mindsd_kit.evaluate.fidelity import psnr
from mindsd_kit.evaluate.quality.curves import ADAPTIVE, RAINFUSION, UNPROTECTED, CurvePoint, rainfusion_at
from mindsd_kit.evaluate.runner import Runner, TimedRun
from mindsd_kit.generation.pipeline_call import PipelineCall

_PRESETS = ("quality", "balanced", "fast", "rainfusion")
_SPARSITY = 0.8
_PSNR_CEILING = 100.0  # Identical clips would be infinite, which JSON cannot hold.


@dataclass(frozen=True)
class ClipScore:
    config: str
    speed_up: float  # of the denoising loop
    psnr: float  # the mean over the calls, in dB
    lowest_psnr: float


def score(result: TimedRun, dense: TimedRun) -> float:
    return min(psnr(result.pixels, dense.pixels), _PSNR_CEILING)


def contenders(points: Sequence[CurvePoint]) -> dict[str, Config]:
    """The attention presets; and on `balanced`'s schedule, adaptive and the rainfusion whose calls take as long.

    All ignore `min_tokens`, since a run that stayed dense would show nothing.
    """
    configs = {name: load_config(name, min_tokens=0) for name in _PRESETS}
    ours = next(point for point in points if (point.method, point.sparsity) == (ADAPTIVE, _SPARSITY))
    matched = round(rainfusion_at(points, "time", ours.time, "sparsity") or _SPARSITY, 2)
    for method, sparsity in ((ADAPTIVE, _SPARSITY), (RAINFUSION, matched)):
        keys = {"method": method, "sparsity": sparsity, "options": UNPROTECTED, "max_error": None, "min_tokens": 0}
        configs[f"{method} at sparsity {sparsity}"] = load_config("balanced", **keys)
    return configs


def measure(runner: Runner, calls: Sequence[PipelineCall], configs: Mapping[str, Config]) -> list[ClipScore]:
    def generate(call: PipelineCall, config: Config | None) -> TimedRun:
        with contextlib.nullcontext() if config is None else runner.patched(config):
            return runner.generate(call)

    for config in (None, *configs.values()):
        with contextlib.nullcontext() if config is None else runner.patched(load_config(config, dense_first_steps=0)):
            runner.warm_up(calls[0], passes=1)
    dense_seconds, seconds = 0.0, dict.fromkeys(configs, 0.0)
    scores: dict[str, list[float]] = {name: [] for name in configs}
    for call in calls:
        dense = generate(call, None)
        dense_seconds += dense.seconds.denoising
        for name, config in configs.items():
            patched = generate(call, config)
            seconds[name] += patched.seconds.denoising
            scores[name].append(score(patched, dense))
    return [
        ClipScore(name, dense_seconds / seconds[name], statistics.fmean(scores[name]), min(scores[name]))
        for name in configs
    ]
