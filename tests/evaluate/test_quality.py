"""The methods on the demo model's real attention. Nothing here is timed."""

import statistics

import pytest

from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.quality import capture, curves, limits
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.generation.pipeline_call import PipelineCall
from tests.support import oracle


@pytest.fixture(scope="module")
def captures():
    pipe = load_demo_pipeline()
    call = PipelineCall.read(pipe, {"prompt": "a purple square moving up", "num_inference_steps": 2, "seed": 77})
    return capture.from_pipeline(Runner(pipe), [call])


def test_a_capture_measures_the_true_error(captures):
    first = captures[0]
    plan = first.plan("rainfusion", 0.8)
    expected = oracle.head_errors(first.attend(plan), oracle.attention(first.q, first.k, first.v)[0])
    assert first.errors(plan) == pytest.approx(expected[0].tolist(), rel=1e-4)


def test_adaptive_has_under_a_third_of_rainfusions_error_for_less_work(captures):
    def error_and_work(*arguments):
        plans = [each.plan(*arguments) for each in captures]
        errors = [error for each, plan in zip(captures, plans, strict=True) for error in each.errors(plan)]
        return statistics.fmean(errors), captures[0].work(plans[0])

    ours, theirs = error_and_work("adaptive", 0.8), error_and_work("rainfusion", 0.75, curves.UNPROTECTED)
    assert ours[0] <= 0.3 * theirs[0]
    assert ours[1] <= theirs[1]


def test_the_limit_holds_for_less_work_than_one_sparsity(captures):
    held = limits.measure(captures, 0.05)
    assert held.within >= 0.9
    assert held.worst <= 1.1 * 0.05
    assert held.tail <= 4.5 * 0.05
    assert held.work < held.uniform_work
    assert held.estimate == pytest.approx(held.error, rel=0.2)


def test_rainfusion_is_interpolated_and_never_extrapolated():
    points = [curves.CurvePoint("rainfusion", 0, work, error, 0, 0) for work, error in ((0.4, 0.1), (0.2, 0.4))]
    assert curves.rainfusion_at(points, "work", 0.3, "error") == pytest.approx(0.2)
    assert curves.rainfusion_at(points, "work", 0.5, "error") is None
