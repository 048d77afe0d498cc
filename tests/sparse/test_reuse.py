"""What is kept between steps. The CPU kernel stands in for an accelerator's, with such a kernel's traits."""

from dataclasses import replace

import pytest
import torch

from mindsd_kit import SparseAttention, layers
from mindsd_kit.kernels.attention.kernels import ATTENTION
from mindsd_kit.kernels.planning.group import GROUP
from mindsd_kit.kernels.planning.probe import PROBE
from tests.support import oracle
from tests.support.profiles import assumed_timings

GRID = (32, 32)


def spy_on(operator, monkeypatch):
    calls, kernel = [], operator.kernels_of("cpu")[0]
    monkeypatch.setattr(operator, "kernels", [replace(kernel, run=lambda *call: calls.append(1) or kernel.run(*call))])
    return calls


@pytest.fixture
def orderings(monkeypatch):
    return spy_on(GROUP, monkeypatch)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    kernel = ATTENTION.kernels_of("cpu")[0]

    def traits(*call):
        return kernel.traits(*call)._replace(keeps_plans=True, min_ranked_tokens=1024)

    monkeypatch.setattr(ATTENTION, "kernels", [replace(kernel, traits=traits)])
    with assumed_timings(per_work=1.3, planning=0.1):
        yield


def steps_that_make(attention, made, total, steps=None):
    qkv, found = oracle.clustered_qkv(heads=1, tokens=1024), []
    for step in steps or range(total):
        attention.set_step(step, total)
        made.clear()
        attention(*qkv, grid=GRID, layer=0)
        found += [step] * bool(made)
    return found


def test_an_order_serves_a_few_steps_of_one_generation(orderings):
    attention = SparseAttention({"min_tokens": 0, "options": {"reuse_steps": 3}})
    assert steps_that_make(attention, orderings, 9, steps=[0, 1]) == [0]  # interrupted
    assert steps_that_make(attention, orderings, 9) == [0, 3, 6, 8]
    assert [entry.earlier for entry in attention._engine._memory._entries.values()] == [(None, None, None)]


def test_by_default_only_an_accelerator_keeps_orders(orderings, request):
    attention = SparseAttention({"min_tokens": 0, "method": "adaptive"})
    assert steps_that_make(attention, orderings, 50, range(6)) == list(range(6))
    request.getfixturevalue("as_on_an_accelerator")
    assert steps_that_make(attention, orderings, 50, range(6)) == [0, 4]
    assert steps_that_make(attention, orderings, 4) == [0, 1, 2, 3]


@pytest.mark.parametrize("method", ["adaptive", "rainfusion"])
def test_a_budget_is_measured_as_often_as_an_order_is_made(method, as_on_an_accelerator, monkeypatch):
    attention = SparseAttention({"min_tokens": 0, "method": method, "max_error": 0.9})
    assert steps_that_make(attention, spy_on(PROBE, monkeypatch), 50, range(6)) == [0, 4]


def test_layers_keep_their_own_groups_and_their_guidance_branches_share_them(orderings):
    attention = SparseAttention({"min_tokens": 0, "options": {"reuse_steps": 3}})
    real = torch.rand(2, 1024) < 0.9
    calls = [(layer, oracle.clustered_qkv(2, 4, 1024, kv_heads=2)) for layer in range(2)]
    fresh = [layers.sparse_attention(*qkv, grid=GRID, key_mask=real) for _, qkv in calls]
    orderings.clear()
    for step, branches in enumerate([2, 1, 2]):
        attention.set_step(step, 10)
        for (layer, qkv), expected in list(zip(calls, fresh, strict=True)) * branches:
            oracle.assert_matches(attention(*qkv, grid=GRID, layer=layer, key_mask=real), expected.double())
    assert len(orderings) == 2 * len(calls)  # of queries and of keys


@pytest.mark.parametrize("max_error", [None, 0.1])
def test_reuse_survives_other_padding_and_other_sizes(max_error):
    attention = SparseAttention({"min_tokens": 0, "sparsity": 0, "max_error": max_error, "options": {"reuse_steps": 9}})
    for step, rows in enumerate([32, 32, 20]):
        q, k, v = oracle.random_qkv(q_len=rows * 32)
        real = torch.rand(1, rows * 32) < 0.7
        attention.set_step(step, 10)
        junk = (x.masked_fill(~real[..., None], torch.nan) for x in (q, k, v))
        out = attention(*junk, grid=(rows, 32), layer=0, key_mask=real)
        oracle.assert_matches(out[:, :, real[0]], oracle.attention(q, k, v, real[:, None, None])[0][:, :, real[0]])
    assert (attention.report().error or 0) < 1e-5


def test_a_kept_budget_that_is_too_small_is_made_up_for_in_rows_and_grows():
    attention = SparseAttention({"min_tokens": 0, "sparsity": 0.9, "max_error": 0.05, "options": {"reuse_steps": 9}})
    plans, (q, k, v) = [], oracle.clustered_qkv(tokens=1024, spread=0.7)
    attention._engine.listener = lambda call: plans.append(call.plan)
    dense = oracle.attention(q, k, v)[0]
    for step in range(8):
        attention.set_step(step, 10)
        unit = 0.05 if step else 1  # Priorities fall with the values, though the relative error does not.
        assert oracle.head_errors(attention(q, k, v * unit, grid=GRID, layer=0), dense * unit).max() < 1.1 * 0.05
    assert plans[1].added_rows.min() > 2 * plans[-1].added_rows.max()
    assert plans[1].block_mask.sum() < plans[-1].block_mask.sum()


def test_a_sample_goes_dense_whatever_else_is_in_its_batch(as_on_an_accelerator):
    samples = oracle.clustered_qkv(tokens=1024, spread=0.05), oracle.random_qkv(q_len=1024)
    together, *alone = (SparseAttention({"max_error": 0.2}) for _ in range(3))
    for step in range(8):
        for attention in (together, *alone):
            attention.set_step(step, 24)
        expected = torch.cat([each(*qkv, grid=GRID, layer=0) for each, qkv in zip(alone, samples, strict=True)])
        out = together(*map(torch.cat, zip(*samples, strict=True)), grid=GRID, layer=0)
        oracle.assert_matches(out, expected.double())
    assert [bool(attention.report().dense_calls) for attention in (together, *alone)] == [False, False, True]
