"""The cost model: its counts on cases worked out by hand, and its times against those measured on an H200."""

import gzip
import json

import pytest
import torch

from mindsd_kit.evaluate.cost.counting import Counting
from mindsd_kit.evaluate.cost.launch import Launch
from mindsd_kit.evaluate.cost.rates import ASCEND_A2, H200
from tests.support.record_released_planner import RECORD

# Milliseconds at commit b27c8dd: planning with a kept order, a whole `auto` call, and the `execute` within that call.
MEASURED = {
    "17550x24": (28, 33, 5.2),
    "32760x12": (25, 66, 7.7),
    "75600x40": (230, 767, 85),
    "118800x24": (208, 729, 120),
}


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches_of(run, *tensors):
    with Counting() as counted:
        run(*tensors)
    return counted.launches


def test_with_a_gpus_rates_it_predicts_the_released_planner_within_a_third():
    traces = json.loads(gzip.decompress(RECORD.read_bytes()))
    for shape, (planning, call, execute) in MEASURED.items():
        kept, anew = (1000 * H200.seconds(Launch(*x) for x in traces[f"{shape} {order}"]) for order in ("kept", "anew"))
        assert kept == pytest.approx(planning, rel=1 / 3), shape
        assert anew == pytest.approx(call - execute, rel=1 / 3), shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_and_allocations_are_free_and_products_count_their_arithmetic(mode):
    with mode():
        launches = launches_of(lambda a, b: (a.new_empty(9), a[None].flatten(0, 1) @ b.T), meta(4, 8), meta(16, 8))
    assert launches == [Launch("mm", moved=2 * (32 + 128 + 64), flops=2 * 4 * 8 * 16)]


def test_cann_spells_out_an_expanded_index():
    x, order = meta(100, 64), meta(10, dtype=torch.int64)
    (gather,) = launches_of(lambda: x.gather(0, order[:, None].expand(-1, 64)))
    (select,) = launches_of(lambda: x.index_select(0, order))
    assert gather.moved == select.moved == 2 * 10 * 64 * 2 + 10 * 8
    assert (gather.staged, gather.single_elements) == (2 * 10 * 64 * 8, 640)
    assert (select.staged, select.single_elements) == (0, 0)
    rows = meta(10, 64)
    assert launches_of(lambda: x.index_copy_(0, order, rows)) == [select._replace(name="index_copy")]


@pytest.mark.parametrize(
    ("run", "on_ai_cpu"),
    [
        (lambda x: x.cumsum(0, dtype=x.dtype), {torch.int64}),
        (lambda x: x.scatter(0, meta(9, dtype=torch.int64), x), {torch.int64}),
        (lambda x: x.argsort(), {torch.int64, torch.int32}),
        (lambda x: torch.searchsorted(x, x), {torch.int64, torch.int32, torch.float32}),
        (lambda x: x + x, set()),
    ],
)
def test_what_goes_to_the_ai_cpu(run, on_ai_cpu):
    dtypes = (torch.int64, torch.int32, torch.float32)
    assert {d for d in dtypes if any(x.ai_cpu_elements for x in launches_of(run, meta(9, dtype=d)))} == on_ai_cpu


def test_memory_is_followed_until_it_is_freed():
    x = meta(1000)
    with Counting() as counted:
        for _ in range(3):
            (x.float() + 1).mul_(2)
    assert (counted.largest, counted.peak, len(counted.launches)) == (4000, 8000, 9)


def test_the_host_runs_ahead_of_the_device_until_it_reads():
    long, short = Launch("long", moved=10**11), Launch("short")
    busy, launch = ASCEND_A2.device_seconds(long), ASCEND_A2.launch_seconds
    assert ASCEND_A2.seconds([long, *[short] * 100]) < busy + 10 * launch
    (read,) = launches_of(lambda x: x.tolist(), meta(3))
    assert ASCEND_A2.seconds([long, read, *[short] * 100]) > busy + 100 * launch
