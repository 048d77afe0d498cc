"""`compare`: one call of a pipeline, dense and patched."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, overload

import numpy as np

from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.config.loading import DEFAULT_PRESET
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate import fidelity
from mindsd_kit.evaluate.compare.attention_share import attention_share
from mindsd_kit.evaluate.compare.comparison import Comparison, Comparisons
from mindsd_kit.evaluate.compare.inspection import Inspector
from mindsd_kit.evaluate.pass_times import estimate, speed_up_range
from mindsd_kit.evaluate.runner import Runner, Seconds, TimedRun, refuse_parallelism, require_finite
from mindsd_kit.evaluate.timing import without_warnings
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.sparse.report import Report

MOST_CONFIGS = 8

logger = logging.getLogger("mindsd_kit")


class _Patched(NamedTuple):
    generation: TimedRun
    report: Report
    inspector: Inspector
    warm_up_seconds: float


@overload
def compare(pipe: Any, config: ConfigSource = None, **call_kwargs: Any) -> Comparison: ...
@overload
def compare(pipe: Any, config: list[ConfigSource] | tuple[ConfigSource, ...], **call_kwargs: Any) -> Comparisons: ...
def compare(pipe: Any, config: Any = None, **call_kwargs: Any) -> Comparison | Comparisons:
    """Run a pipeline dense and patched from the same noise, and measure what is gained and what is lost.

    It takes one dense generation, two for each config, and six passes more. The pipeline is left as it was, with any
    patch that it had.

    Args:
        pipe: an image or video pipeline, which may be modular.
        config: a preset name, a YAML path, a dict or a Config. None means the `balanced` preset. A list of them gives
            a tuple of results, which prints and saves as one.
        call_kwargs: the pipeline's own arguments, and `seed` (default 0) unless they include a `generator`.
    """
    several = isinstance(config, list | tuple)
    configs = named_configs(list(config) if several else [config])
    results = run_comparison(Runner(pipe), configs, call_kwargs, logger.info)
    return results if several else results[0]


def named_configs(sources: list[Any]) -> dict[str, Config]:
    if not 1 <= len(sources) <= MOST_CONFIGS:
        raise ArgumentError(f"there are {len(sources)} configs; compare takes from 1 to {MOST_CONFIGS}")
    configs = {}
    for number, source in enumerate((DEFAULT_PRESET if each is None else each for each in sources), 1):
        unnamed = f"config {number}" if sources[1:] else "patched"
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else unnamed
        if name in configs:
            raise ArgumentError(f"config {name!r} is given twice; keep one")
        configs[name] = load_config(source)
        refuse_parallelism(configs[name])
    return configs


def run_comparison(
    runner: Runner, configs: Mapping[str, Config], arguments: Mapping[str, Any], progress: Callable[[str], None]
) -> Comparisons:
    call, stages = PipelineCall.read(runner.pipe, arguments), 2 * len(configs) + 1
    runs: dict[str, _Patched] = {}
    with runner.borrowed():
        for config in configs.values():  # One that does not suit the pipeline fails before any time is spent.
            with without_warnings(), runner.patched(config):
                pass
        started = runner.clock()
        early_passes = runner.warm_up(call)  # far enough from the dense generation to show if that was disturbed
        warm_ups = runner.clock() - started
        for name, config in configs.items():
            with runner.patched(config) as patch:
                progress(f"[{2 * len(runs) + 1}/{stages}] {name}: warming up, and measuring the attention error")
                inspector = patch.listener = Inspector()
                with without_warnings():  # The timed generation gives them.
                    warm_up = require_finite(runner.generate(call), "patched").seconds.total
                    patch.report()
                patch.listener = None
                progress(f"[{2 * len(runs) + 2}/{stages}] {name}: timing")
                generation = require_finite(runner.generate(call), "patched")
                runs[name] = _Patched(generation, patch.report(), inspector, warm_up)
        progress(f"[{stages}/{stages}] Timing the original pipeline")
        started = runner.clock()
        share = attention_share(runner, call)
        warm_ups += runner.clock() - started
        dense = require_finite(runner.generate(call), "dense")

    dense_time = estimate(dense.passes, dense.seconds.denoising, [early_passes])
    samples, frames, height, width, _ = dense.pixels.shape

    def comparison(name: str, run: _Patched) -> Comparison:
        patched, ours, theirs = run.generation, run.generation.pixels, dense.pixels
        patched_time = estimate(patched.passes, patched.seconds.denoising)
        frame_psnr = [fidelity.psnr(ours[index], theirs[index]) for index in np.ndindex(samples, frames)]
        return Comparison(
            name=name,
            psnr=fidelity.psnr(ours, theirs),
            ssim=fidelity.ssim(ours, theirs) if min(height, width) >= fidelity.SSIM_WINDOW else None,
            frame_psnr=np.reshape(frame_psnr, (samples, frames)),
            dense_seconds=_with_denoising(dense.seconds, dense_time.seconds),
            patched_seconds=_with_denoising(patched.seconds, patched_time.seconds),
            speed_up_range=speed_up_range(dense_time, patched_time),
            warm_up_seconds=run.warm_up_seconds + warm_ups,
            attention_share=share,
            report=run.report,
            dense=theirs,
            patched=ours,
            _passes={"rehearsal": early_passes, "dense": dense.passes, "patched": patched.passes},
            _inspector=run.inspector,
            _call={"pipeline": type(runner.pipe).__name__, **call.summary()},
            _environment=runner.environment(),
        )

    return Comparisons(comparison(name, run) for name, run in runs.items())


def _with_denoising(wall: Seconds, denoising: float) -> Seconds:
    return Seconds(denoising, wall.total - wall.denoising + denoising, wall.encoding)
