import math
import random

import pytest

from mindsd_kit import load_config
from mindsd_kit.cache.placement import planned_steps
from mindsd_kit.evaluate.tune.search import Measurement, Search, search_calls
from mindsd_kit.evaluate.tune.space import Point, Space
from tests.support.made_up_models import MadeUpModel, every_point

BASE = load_config({"sparsity": 0.8, "dense_first_steps": "20%", "dense_first_layers": 1})
PLAIN = Space(BASE, steps=20, layers=30, cacheable=False)
DISTILLED = Space(load_config(BASE, cache={"threshold": 0.03}), steps=4, layers=4, cacheable=True)
WHOLE = Space(BASE, steps=50, layers=30, cacheable=True, has_8bit=True)


def run(model, target=30, budget=40):
    search = Search(model.space, target, budget, model)
    return (*search.run(), search.trials)


@pytest.mark.parametrize(
    "space", [PLAIN, DISTILLED, pytest.param(WHOLE, marks=pytest.mark.full)], ids=["plain", "distilled", "whole"]
)
@pytest.mark.parametrize("traits", [{}, {"fragility": 3, "cache_harm": 3}, {"fragility": 0.3, "attention": 0.4}])
def test_it_comes_within_a_tenth_of_the_best_of_all_configs(space, traits):
    model = MadeUpModel(space, **traits)
    outcome, winner, _ = run(model)
    assert outcome == "met"
    assert model.truth(winner).psnr >= 30
    assert model.truth(winner).seconds <= 1.1 * model.best_seconds(30)


@pytest.mark.parametrize("budget", [8, 9, 13, 24, 60])
def test_the_budget_holds_and_the_check_is_on_calls_that_the_search_never_saw(budget):
    model = MadeUpModel(PLAIN, offsets=(1, -1, 0, -2, 2), jitter=0.03)
    outcome, winner, trials = run(model, budget=budget)
    assert outcome == "met"
    assert len(set(model.log)) == len(model.log) <= budget
    checked = {trial.call for trial in trials if trial.point == winner and trial.is_check}
    assert checked
    assert {trial.point for trial in trials if trial.call in checked} == {winner}
    assert {trial.call for trial in trials if trial.point == winner and trial.psnr >= 30} == {c for c, *_ in model.log}


def test_after_a_failed_check_a_safer_config_must_pass_that_call_and_new_ones():
    hard = search_calls(40)
    model = MadeUpModel(PLAIN, offsets=(*[0] * hard, -6, *[0] * 20))
    outcome, winner, trials = run(model)
    [failure] = [trial for trial in trials if trial.is_check and trial.psnr < 30]
    assert (outcome, failure.call) == ("met", hard)
    assert model.truth(winner).psnr >= 36
    assert min(trial.call for trial in trials if trial.point == winner and trial.is_check) > hard


def test_a_config_that_passes_no_check_is_never_the_answer():
    model = MadeUpModel(PLAIN, offsets=(0, *[-60] * 20))
    assert run(model, budget=16)[:2] == ("unconfirmed", None)


def test_a_target_out_of_reach():
    model = MadeUpModel(PLAIN, fragility=1000)
    outcome, winner, trials = run(model)
    assert (outcome, winner) == ("missed", None)
    assert max(trial.psnr for trial in trials) > max(model.truth(point).psnr for point in every_point(PLAIN)) - 6


def test_nothing_is_faster_where_planning_costs_more_than_it_saves():
    assert run(MadeUpModel(PLAIN, planning=1.2))[:2] == ("not_faster", None)


@pytest.mark.parametrize("budget", [8, 40])
def test_the_cache_alone_wins_where_sparse_attention_is_slow(budget):
    outcome, winner, _ = run(MadeUpModel(DISTILLED, planning=3), budget=budget)
    assert outcome == "met"
    assert (DISTILLED.config(winner).method, DISTILLED.config(winner).cache.threshold) == ("dense", winner.cache)


@pytest.mark.parametrize(("rounding", "precision"), [(0.003, "auto"), (0.1, "full")])
def test_the_budget_of_the_cache_and_the_precision_are_searched(rounding, precision):
    config = WHOLE.config(run(MadeUpModel(WHOLE, cache_harm=0.2, rounding=rounding))[1])
    assert (config.cache.method, config.precision) == ("replay", precision)
    assert config.cache.budget <= 0.5


@pytest.mark.parametrize("budget", [8, 16, 40])
@pytest.mark.parametrize("seed", range(6))
def test_no_trial_is_both_faster_and_better_than_the_winner(budget, seed):
    draw = random.Random(seed)
    model = MadeUpModel(WHOLE, planning=draw.random(), offsets=[draw.gauss(0, 1) for _ in range(9)], jitter=0.1)
    search = Search(WHOLE, 30, budget, model)
    outcome, winner = search.run()
    compared = {trial.point: trial for trial in search.trials if trial.call == search.hardest}
    assert search.generations == len(model.log) <= budget
    assert (outcome == "met") == (winner in compared)
    for own in [compared[winner]] if winner else []:
        assert not [t for t in compared.values() if own.psnr < t.psnr < math.inf and t.seconds < own.seconds]


def test_lucky_timings_of_identical_results_are_no_gain():
    search = Search(DISTILLED, 30, 20, lambda _call, point, *_: Measurement(math.inf, 1.0 if point is None else 0.5))
    assert search.run() == ("not_faster", None)


def test_a_busy_machine_during_the_first_dense_run_is_no_gain():
    model = MadeUpModel(PLAIN, planning=1.2)

    def measure(call, point, is_check, _timed):
        return Measurement(math.inf, 2.0) if (call, point) == (0, None) else model(call, point, is_check)

    assert Search(PLAIN, 30, 20, measure).run()[1] is None


def test_one_disturbed_check_does_not_waste_the_search():
    model = MadeUpModel(PLAIN)

    def measure(call, point, is_check, _timed):
        found = model(call, point, is_check)
        return found._replace(seconds=9) if point and call == search_calls(24) else found

    assert Search(PLAIN, 30, 24, measure).run() == run(MadeUpModel(PLAIN), budget=24)[:2] != ("not_faster", None)


def test_it_can_start_from_the_extremes():
    space = Space(load_config(BASE, max_error=0, sparsity=1), steps=4, layers=4, cacheable=False)
    outcome, _, trials = run(MadeUpModel(space), budget=12)
    assert (outcome, trials[0].point) == ("met", space.start)


def test_the_space_has_no_two_points_that_run_alike():
    alike = {
        (point.max_error, point.sparsity, DISTILLED.dense_shares(point), point.cache)
        for point in every_point(DISTILLED)
    }
    assert len(alike) == len(every_point(DISTILLED))
    assert DISTILLED.start in every_point(DISTILLED)
    assert DISTILLED.config(DISTILLED.start) == DISTILLED.base
    assert {point.cache for point in every_point(PLAIN)} == {None}
    assert {point._replace(cache=None) for point in every_point(Space(DISTILLED.base, 4, 0, True))} == {Point()}
    assert {point.dense_first_steps for point in every_point(Space(BASE, None, 4, False))} == {0}


@pytest.mark.parametrize("steps", [10, 12, 17])
def test_no_two_budgets_that_come_to_the_same_steps_are_tried(steps):
    def computed(point):
        first, last, _ = (round(share * steps) for share in space.dense_shares(point))
        return planned_steps(point.cache_budget or 1, steps, first, last)

    space = Space(load_config(BASE, cache={"budget": 0.45}), steps, layers=30, cacheable=True)
    assert space.start.cache_budget == 0.45
    for harm in (0.05, 1, 5):
        tried = {trial.point for trial in run(MadeUpModel(space, cache_harm=harm), budget=60)[2]}
        assert len({(point._replace(cache_budget=None), computed(point)) for point in tried}) == len(tried) > 5
    budgets = {space._plain(Point(cache_budget=budget)) for budget in (0.8, 0.65, 0.5, 0.4, 0.33, 0.25)}
    assert len(set(map(computed, budgets))) == len(budgets)
