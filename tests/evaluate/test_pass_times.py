import dataclasses
import itertools
import math

import pytest

from mindsd_kit import compare, tune
from mindsd_kit.evaluate.pass_times import Kind, ceiling, estimate, summarise
from mindsd_kit.evaluate.runner import Runner
from tests.support.demo_clips import LAYERS, SMALL, SPARSE, count_work_as_time, demo

DENSE, SPARSE_PASS, CACHED = (Kind(0, (), sparse, dense, None) for sparse, dense in ((0, 4), (3, 1), (0, 0)))
STEPS = 8
CALL = {**SMALL, "num_frames": 6, "num_inference_steps": STEPS}
CONFIG = {**SPARSE, "dense_first_steps": 3}
TRUE_SPEED_UP = STEPS / (3 + 5 / 4)


def test_each_kind_has_its_own_median():
    passes = {DENSE: [10, 10, 90], SPARSE_PASS: [3, 4, 5, 6, 70], CACHED: [1] * 9}
    assert estimate(passes, 207 + 2) == (30 + 25 + 9 + 2, 30 + 20 + 9 + 2, 150 + 30 + 9 + 2)
    assert estimate(passes, 207, [{DENSE: [50, 8, 8]}, {DENSE: [99]}]).seconds == 24 + 25 + 9
    assert [row[:2] for row in summarise(passes)] == [("dense", 3), ("sparse", 5), ("cached", 9)]
    assert ceiling({DENSE: [10] * 17}, passes, 0.8) == pytest.approx(17 / (3 + 5 * 0.4))
    assert ceiling({DENSE._replace(shapes=size): [1] for size in range(3)}, passes, 0.8) == math.inf


@pytest.fixture
def busy(monkeypatch):
    """Makes a demo pipeline whose passes take `delay(generation, pass)` longer. Warm-ups are never disturbed."""
    now, generate, place = count_work_as_time(monkeypatch), Runner.generate, []
    generations = itertools.count()

    def numbered(runner, call):
        place[:] = next(generations), itertools.count()
        try:
            return generate(runner, call)
        finally:
            place.clear()

    def make(delay):
        def wait(*_):
            now[0] += delay(place[0], next(place[1])) if place else 0

        pipe = demo()
        pipe.transformer.proj_out.register_forward_hook(wait)
        return pipe

    monkeypatch.setattr(Runner, "generate", numbered)
    return make


def test_a_few_disturbed_passes_change_nothing(busy):
    result = compare(busy(lambda _, step: 100 * (step == 5)), CONFIG, **CALL)
    assert result.speed_up == result.total_speed_up == TRUE_SPEED_UP
    assert (result.speed_up_range, result.warnings) == ((TRUE_SPEED_UP, TRUE_SPEED_UP), [])
    rows = [(row["kind"], row["passes"], row["median"]) for row in result.to_dict()["passes"]["patched"]]
    assert rows == [("dense", 3, LAYERS), ("sparse", 5, LAYERS / 4)]


def test_skipped_steps_take_no_time_and_do_not_pull_the_median_down(busy):
    config = {"method": "dense", "cache": {"method": "replay", "budget": "50%"}}
    result = compare(busy(lambda *_: 0), config, **{**CALL, "num_frames": 2, "num_inference_steps": 12})
    assert result.speed_up == 12 / len(result.report.computed_steps) == 2
    rows = [(row["kind"], row["passes"], row["median"]) for row in result.to_dict()["passes"]["patched"]]
    assert rows == [("dense", 6, LAYERS)]


def test_a_wholly_disturbed_dense_run_is_no_gain_and_is_warned_of(busy, tmp_path):
    result = compare(busy(lambda generation, _: LAYERS * (generation == 2)), CONFIG, **CALL)
    assert (result.speed_up, result.speed_up_range) == (TRUE_SPEED_UP, (TRUE_SPEED_UP, 2 * TRUE_SPEED_UP))
    result.save(tmp_path / "page.html")
    assert "idle machine" in str(result)
    assert "idle machine" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_speed_up_beyond_attentions_share_is_doubted(busy):
    result = compare(busy(lambda *_: 0), CONFIG, **CALL)
    assert not dataclasses.replace(result, attention_share=0.75).warnings
    assert "explains only 1.45×" in dataclasses.replace(result, attention_share=0.5).warnings[0]


def test_tune_claims_nothing_from_a_disturbed_check(busy):
    lines = []
    # The check's dense generation is the last but one.
    pipe = busy(lambda generation, _: 10 * LAYERS * (generation == 6))
    result = tune(pipe, [{**CALL, "num_inference_steps": 4}], 5, budget=8, config=SPARSE, progress=lines.append)
    assert "Checking on example 2, original" in lines[-2]
    assert result.speed_up == 4
    assert "idle machine" in str(result)
