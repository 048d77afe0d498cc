"""What the patch costs where sparse attention would not pay."""

from collections.abc import Iterator

import torch

from mindsd_kit.evaluate.bench.operators import Run, compare_with_peer
from mindsd_kit.evaluate.timing import BenchSetup, Case, without_warnings


def short_sequences(setup: BenchSetup) -> Iterator[Case]:
    plain, patched = _short_clip(setup, is_patched=False), _short_clip(setup, is_patched=True)
    with without_warnings():  # Every generation would say that nothing was sparse.
        case = compare_with_peer("demo pipeline: 768 tokens, all dense", "unpatched", plain, patched, setup, exact=True)
    yield case


def _short_clip(setup: BenchSetup, is_patched: bool) -> Run:
    from mindsd_kit.demo.pipeline import load_demo_pipeline
    from mindsd_kit.patching import patch

    pipeline = load_demo_pipeline(setup.dtype).to(setup.device)
    pipeline.set_progress_bar_config(disable=True)
    if is_patched:
        patch(pipeline)
    size = {"num_frames": 3, "num_inference_steps": 2}
    return lambda: pipeline(generator=torch.Generator().manual_seed(0), output_type="pt", **size).frames
