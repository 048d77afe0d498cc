"""Whole generations of the demo model, patched and unpatched."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from mindsd_kit.measure.operators import compare_with_peer
from mindsd_kit.measure.timing import Case, Entry, Setup, time_interleaved, without_warnings

PRESETS = ("quality", "balanced", "fast", "rainfusion")
PROMPTS = ("a red circle moving right", "a yellow triangle moving down", "a blue square moving left")
CLIP: dict[str, int] = {}  # the demo's own size and steps


def _demo(setup: Setup, preset: str | None = None) -> Any:
    from mindsd_kit.demo.pipeline import load_demo_pipeline
    from mindsd_kit.patching import patch

    pipeline = load_demo_pipeline(setup.dtype).to(setup.device)
    pipeline.set_progress_bar_config(disable=True)
    if preset is not None:
        patch(pipeline, preset)
    return pipeline


def _generate(pipeline: Any, seed: int = 0, **size: int) -> torch.Tensor:
    return pipeline(PROMPTS[seed], generator=torch.Generator().manual_seed(seed), output_type="pt", **size).frames


def short_sequences(setup: Setup) -> Iterator[Case]:
    """What the patch costs where sparse attention would not pay."""
    plain, patched = (
        functools.partial(_generate, _demo(setup, preset), num_frames=3, num_inference_steps=2)
        for preset in (None, "balanced")
    )
    with without_warnings():  # Every generation would say that nothing was sparse.
        case = compare_with_peer("demo pipeline: 768 tokens, all dense", "unpatched", plain, patched, setup, exact=True)
    yield case


def presets(setup: Setup) -> Iterator[Case]:
    """Each preset's speed, and how far its clips are from the dense ones of the same seeds."""
    pipelines = {"unpatched": _demo(setup), **{preset: _demo(setup, preset) for preset in PRESETS}}
    case = Case(f"demo pipeline: presets, {setup.dtype}", [Entry("unpatched", is_baseline=True)])
    seeds = range(len(PROMPTS))
    dense = [_generate(pipelines["unpatched"], seed, **CLIP) for seed in seeds]
    with without_warnings():
        for preset in PRESETS:
            scores = [_psnr(_generate(pipelines[preset], seed, **CLIP), dense[seed]) for seed in seeds]
            case.entries.append(Entry(preset, note=f"PSNR {min(scores):.1f} to {max(scores):.1f} dB"))
        runs = {name: functools.partial(_generate, pipeline, **CLIP) for name, pipeline in pipelines.items()}
        time_interleaved(case, runs, replace(setup, repeats=min(setup.repeats, 3)))
    yield case


def _psnr(clip: torch.Tensor, reference: torch.Tensor) -> float:
    mean_square = float((clip - reference).float().square().mean())
    return -10 * math.log10(mean_square) if mean_square else math.inf
