import json

import pytest
import torch

from mindsd_kit import MindsdError, SparseAttention, layers
from tests.support import oracle

GRID = (32, 40)  # ten blocks


@pytest.fixture
def qkv():
    return oracle.random_qkv(heads=1, q_len=1280, size=8)


def work_at(attention, qkv, step, total, layer=0, **arguments):
    attention.set_step(0, total)
    attention.set_step(step, total)
    attention(*qkv, grid=GRID, layer=layer, **arguments)
    return attention.report().work


@pytest.mark.parametrize(
    ("config", "total", "dense"),
    [
        ({"dense_first_steps": "20%"}, 10, [0, 1]),
        ({"dense_first_steps": "20%"}, 11, [0, 1, 2]),
        ({"dense_first_steps": "20%"}, 1, [0]),
        ({"dense_first_steps": "28%"}, 25, list(range(7))),  # 0.28 * 25 is above 7 in floats
        ({"dense_first_steps": 1, "dense_last_steps": 2}, 5, [0, 3, 4]),
        ({"rules": [{"steps": "1-2, 4", "method": "dense"}]}, 6, [1, 2, 4]),
        ({"rules": [{"steps": "50%-100%", "method": "dense"}]}, 5, [3, 4]),
        ({"dense_first_steps": 1, "rules": [{"steps": 0, "sparsity": 0.5}]}, 2, [0]),
    ],
)
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_exactly_the_configured_steps_are_dense(qkv, config, total, dense):
    attention = SparseAttention(config)
    assert [step for step in range(total) if work_at(attention, qkv, step, total) is None] == dense


def test_later_rules_win(qkv):
    rules = [{"layers": "1-3", "sparsity": 0.5}, {"layers": "75%-100%", "sparsity": 0.9}, {"model": "b", "sparsity": 0}]
    attention = SparseAttention({"method": "rainfusion", "rules": rules})
    assert [work_at(attention, qkv, 0, 1, layer, num_layers=4) for layer in range(4)] == [0.2, 0.5, 0.5, 0.1]
    assert attention.report().notes == ("rules[2] selected no call",)
    assert work_at(attention, qkv, 0, 1, num_layers=4, model="b") == 1
    with pytest.raises(MindsdError, match="num_layers"):
        attention(*qkv, grid=GRID, layer=0)


def test_dense_and_sparse_calls_honour_the_same_arguments():
    q, k, v = oracle.random_qkv(2, 4, 1300, kv_heads=2)
    real = torch.rand(2, 1300) < 0.9
    arguments = {"grid": GRID, "text_len": 20, "key_mask": real, "scale": 0.5}
    attention = SparseAttention("rainfusion", dense_first_layers=1)
    dense, sparse = (
        attention(*(x.transpose(1, 2) for x in (q, k, v)), layer=layer, layout="BSND", **arguments).transpose(1, 2)
        for layer in range(2)
    )
    oracle.assert_matches(dense, oracle.attention(q, k, v, real[:, None, None], 0.5)[0])
    assert torch.equal(sparse, layers.sparse_attention(q, k, v, method="rainfusion", **arguments))


def test_report(qkv):
    attention = SparseAttention("rainfusion", dense_first_steps=1, dense_first_layers=1)
    for _ in range(2):
        for step in range(3):
            attention.set_step(step, 3)
            for layer in range(2):
                attention(*qkv, grid=GRID, layer=layer)
    report = attention.report()
    data = json.loads(json.dumps(report.to_dict()))
    assert data["dense_calls"] == {"dense_first_steps": 2, "dense_first_layers": 2}
    assert (data["sparse_calls"], data["backend"], data["work"], data["error"]) == (2, "cpu", 0.2, None)
    assert data["config"]["dense_first_steps"] == 1
    assert data["versions"]["torch"] == torch.__version__
    assert "20.0% of dense" in str(report)


@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_without_a_step_schedules_are_off_and_the_report_says_so(qkv):
    attention = SparseAttention({"dense_first_steps": "100%"})
    attention(*qkv, grid=GRID, layer=0)
    assert attention.report().sparse_calls == 1
    assert "step schedules are off" in str(attention.report())


def test_one_warning_when_nothing_was_sparse(qkv, caplog):
    attention = SparseAttention(min_tokens=5000)
    for step in range(3):
        attention.set_step(step, 3)
        attention(*qkv, grid=GRID, layer=0)
    attention.report()
    attention.set_step(0, 3)
    assert ["min_tokens" in message for message in caplog.messages] == [True]


def test_min_tokens_is_printed_with_its_two_numbers(qkv, caplog):
    attention = SparseAttention(min_tokens=5000)
    attention(*qkv, grid=GRID, layer=0)
    report, numbers = attention.report(), f"({qkv[0].shape[2]:,} tokens; sparse attention starts at 5,000)"
    assert numbers in str(report)
    assert numbers in caplog.text
    assert report.to_dict()["dense_calls"] == {"min_tokens": 1}


def test_the_dense_preset_warns_of_nothing(qkv, caplog):
    attention = SparseAttention("dense")
    attention(*qkv, grid=GRID, layer=0, num_layers=1)
    assert attention.report().dense_calls == {"method: dense": 1}
    assert not caplog.records


def test_strict_refuses_a_fallback(qkv):
    doubles = [x.double() for x in qkv]
    with pytest.raises(MindsdError, match=r"float64.*strict: false"):
        SparseAttention("rainfusion", strict=True)(*doubles, grid=GRID, layer=0)
    lenient = SparseAttention("rainfusion", min_tokens=0)
    lenient(*doubles, grid=GRID, layer=0)
    assert lenient.report().backend == "reference"
    assert "float64" in lenient.report().notes[0]


def test_a_device_without_a_kernel_stays_dense(qkv):
    attention = SparseAttention("rainfusion")
    attention(*(x.to("meta") for x in qkv), grid=GRID, layer=0)
    assert attention.report().dense_calls == {"there is no sparse kernel for meta devices": 1}


@pytest.mark.parametrize(("i", "total"), [(-1, 4), (4, 4), (0, 0), (0.5, 4)])
def test_bad_steps(i, total):
    with pytest.raises(ValueError, match=r"i=|total="):
        SparseAttention().set_step(i, total)


@pytest.mark.parametrize(
    ("config", "is_sparse"),
    [({"method": "rainfusion"}, True), ({"method": "rainfusion", "max_error": 0.1}, False), ({}, False)],
)
def test_more_planning_needs_a_longer_sequence(qkv, config, is_sparse):
    assert (work_at(SparseAttention(config), qkv, 0, 1) is not None) == is_sparse
