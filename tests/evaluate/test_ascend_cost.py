"""What the cost model counts on the Ascend path, and the lengths that are taken from it. Nothing here is timed."""

import pytest
import torch

from mindsd_kit import SparseAttention
from mindsd_kit.config import load_config
from mindsd_kit.evaluate.bench import ascend
from mindsd_kit.evaluate.cost.ascend import CALLS, Call, count, count_dense, count_sparse
from mindsd_kit.evaluate.cost.rates import ASCEND_A2
from mindsd_kit.evaluate.timing import Setup
from mindsd_kit.kernels.attention.npu import TUNING

WINDOW = {"options": {"order": "window"}}


def of_length(tokens):
    return Call("", (round(tokens / 1024), 32, 32), 12)


def share_of_dense(call, counted):
    return ASCEND_A2.seconds(counted.launches) / ASCEND_A2.seconds(count_dense(call).launches)


@pytest.mark.parametrize("call", [CALLS[0], pytest.param(CALLS[1], marks=pytest.mark.full), CALLS[2]])
def test_the_default_is_cheap_and_never_waits(call):
    counts = count_sparse(call, load_config("balanced"))
    assert len(counts.kept.launches) <= 150
    assert share_of_dense(call, counts.kept) <= 0.35
    assert [x.name for counted in counts for x in counted.launches if x.ai_cpu_elements or x.waits] == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("length", "keys", "period"),
    [
        (TUNING.min_tokens, {"method": "rainfusion", "max_error": None}, 1),
        (TUNING.min_ranked_tokens, {**WINDOW, "max_error": None}, 1),
        (TUNING.min_limited_tokens, WINDOW, 4),
        (TUNING.min_content_tokens, {"method": "adaptive"}, 4),
        (TUNING.min_remeasured_tokens, {"method": "adaptive"}, 1),
    ],
)
def test_each_plan_pays_from_its_length_and_not_at_two_thirds_of_it(length, keys, period):
    def mean_share(call):
        fresh, kept, _ = count_sparse(call, load_config("balanced", **keys))
        return (share_of_dense(call, fresh) + (period - 1) * share_of_dense(call, kept)) / period

    assert mean_share(of_length(length)) < 1 < mean_share(of_length(length * 2 / 3))


@pytest.mark.parametrize(
    ("tokens", "steps", "keys", "expected"),
    [
        (16_384, 50, {}, "dense"),
        (16_384, 50, {"max_error": None}, "window"),
        (32_768, 4, {}, "dense"),
        (32_768, 50, {"options": {"reuse_steps": 1}}, "dense"),
        (32_768, 4, {"max_error": None}, "content"),
        (26_624, 4, {"options": {"reuse_steps": 2}}, "content"),
        (26_624, 50, {}, "window"),
    ],
)
def test_auto_takes_a_cheaper_plan_where_adaptive_would_not_pay(tokens, steps, keys, expected):
    attention, call, plans = SparseAttention(backend="npu", **keys), of_length(tokens), []
    attention._engine.listener = lambda seen: plans.append(seen.plan)
    attention.set_step(steps // 2, steps)
    count(lambda: attention(*call.tensors(), grid=call.grid, layer=0))
    assert (("window" if plans[0].key_order.shape[1] == 1 else "content") if plans else "dense") == expected


def test_the_suite_reports_each_count():
    (case,) = ascend.modelled(Setup(torch.device("cpu"), torch.float32, 2048, 1))
    dense, steady, fresh, _ = case.entries
    assert "modelled" in case.title
    assert dense.note.startswith("100.0% of dense, 1 launch, 0.0 GB moved, 0.0 TFLOP, largest tensor 6 MB")
    assert dense.seconds == pytest.approx(4 * 12 * 128 * 2048**2 / 170e12 + 53e-6)
    assert dense.seconds < steady.seconds < fresh.seconds
    assert all(entry.note.endswith("on the AI CPU: none") for entry in case.entries)
