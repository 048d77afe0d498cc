"""Ascend ranks from a sample, without the values, and groups in bfloat16. That must cost little on real attention."""

import statistics

import pytest
import torch

from benchmarks.dinov2 import Recorder
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.quality.capture import Capture
from mindsd_kit.layout import Span, TokenLayout

LAYOUT = TokenLayout((Span.of_grid((16, 16, 16)),))


@pytest.mark.full
@torch.no_grad()
def test_its_plans_err_about_as_the_cpus_with_the_same_blocks():
    with Recorder() as recorder:
        generator = torch.Generator().manual_seed(0)
        load_demo_pipeline(torch.float32)(num_inference_steps=3, generator=generator, output_type="pt")
    errors = {"cpu": [], "npu:0": []}
    for call in recorder.calls:
        if call.key.shape[2] == LAYOUT.length:
            capture = Capture(*call[:3], LAYOUT, call.query.shape[3] ** -0.5)
            for device, own in errors.items():
                plan = capture.to(torch.device(device), torch.bfloat16).plan("adaptive", 0.8, block_size=(128, 128))
                own += capture.errors(plan.to("cpu"))
    on_cpu, on_npu = map(statistics.fmean, errors.values())
    assert on_npu < 1.2 * on_cpu
