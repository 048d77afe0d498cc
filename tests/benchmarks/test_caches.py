"""The benchmark of the step caches. Time is counted in blocks that ran, so nothing here depends on the clock."""

import pytest
import torch

from benchmarks import cached_step, caches
from benchmarks.cache_tables import DEMO_SEED, demo_calls
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.quality.clips import Outcome
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.generation.pipeline_call import PipelineCall

pytestmark = pytest.mark.full
STEPS, BLOCKS = 24, 4


def test_rivals_are_read_at_equal_time_and_leave_nothing_behind(monkeypatch):
    pytest.importorskip("cache_dit")
    pipe, blocks = load_demo_pipeline(), []
    pipe.set_progress_bar_config(disable=True)
    for block in pipe.transformer.blocks:
        block.ffn.register_forward_hook(lambda *_: blocks.append(None))
    monkeypatch.setattr(Runner, "clock", lambda _: len(blocks))
    size = {"num_frames": 1, "height": 32, "width": 32, "num_inference_steps": STEPS}
    runner, calls = Runner(pipe), [PipelineCall.read(pipe, {**size, "seed": seed}) for seed in (1, 2)]
    before = runner.generate(calls[0]).pixels

    result = caches.measure(runner, calls, lambda _: None)
    assert [(trial.speed_up, trial.passes) for trial in result.ours] == [(3, 1 / 3), (2, 1 / 2)]
    assert ([rival.name for rival in result.rivals], result.notes) == (["FirstBlockCache", "DBCache"], [])
    for rival in result.rivals:
        for trial in rival.trials:  # Their first block runs in every step.
            assert trial.speed_up == pytest.approx(1 / (trial.passes + (1 - trial.passes) / BLOCKS))
        assert rival.trials[0].speed_up < 3
        assert min(trial.psnr for trial in rival.trials) <= rival.psnr < result.ours[0].psnr
    assert (runner.generate(calls[0]).pixels == before).all()


@pytest.mark.parametrize(("speed_up", "psnr"), [(1.5, None), (2, 40), (4, 30), (9, 20)])
def test_a_rival_is_interpolated_and_gets_the_benefit_of_the_doubt(speed_up, psnr):
    trials = [Outcome("", 8, 20, 0), Outcome("", 2, 40, 0)]
    assert caches.psnr_at(trials, speed_up) == pytest.approx(psnr)


@pytest.fixture
def narrow(monkeypatch):
    for name, value in {"HEADS": 1, "FFN": 16, "TEXT": (4, 8), "CPU_CLIP": (5, 32, 32), "BLOCKS": 3}.items():
        monkeypatch.setattr(cached_step, name, value)


def test_all_time_outside_the_blocks_is_charged_to_the_cached_steps(narrow):
    ran = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: ran.append(type(module).__name__)):

        def clock():
            return 100 * ran.count("FeedForward") + ran.count("Conv3d")

        cost = cached_step.measure(torch.device("cpu"), torch.float32, clock)
    assert (cost.tokens, cost.computed_seconds) == (8, 300)
    assert cost.cached_seconds == (10 + 7 + 2) / 7  # every step, then the cached ones and the end of each gap again


def test_the_demo_is_measured_on_five_prompts_and_seeds_of_its_own():
    calls = demo_calls(PipelineCall({"prompt": "a circle", "num_inference_steps": 16}, 7), None, None)
    assert [call.seed for call in calls] == list(range(DEMO_SEED + 7, DEMO_SEED + 12))
    assert len({call.arguments["prompt"] for call in calls}) == 5
    assert {call.arguments["num_inference_steps"] for call in calls} == {50}
