"""The device's profile decides between dense and sparse. The clock is the test's, so no real time is asserted."""

import itertools
import json
import random
import threading
import types
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel

from mindsd_kit import SparseAttention, layers, patch
from mindsd_kit.config.options import OPTION_READERS
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.kernels import profile
from mindsd_kit.kernels.profile import store
from mindsd_kit.kernels.profile.records import PlanningTiming
from mindsd_kit.patching import upstream
from mindsd_kit.sparse.engine import DENSE_IS_FASTER, TOO_MUCH_WORK
from mindsd_kit.sparse.methods.table import METHODS
from tests.support import oracle
from tests.support.profiles import Machine, as_an_accelerator

GRID = (32, 32)
QKV = oracle.clustered_qkv(heads=1, tokens=1024, spread=0.05)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDSD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def machine():
    with as_an_accelerator(Machine()) as machine:
        yield machine


def run(steps=4, qkv=QKV, **config):
    """The report and the output of one call in the middle of a generation."""
    attention = SparseAttention(dense_first_steps=0, **config)
    attention.set_step(1, steps)
    out = attention(*qkv, grid=(qkv[0].shape[2] // 32, 32), layer=0)
    return attention.report(), out


def stored(folder):
    (file,) = folder.glob("*.json")
    return [timing for timings in json.loads(file.read_text())["timings"].values() for timing in timings]


def restart():
    profile._unstored.clear()
    store._parse.cache_clear()


def test_the_timings_are_the_machines_and_the_report_gives_them(machine, folder, capsys):
    machine.kernel, machine.grouping, state = 0.3, 0.02, torch.get_rng_state()
    report, _ = run(max_error=None)
    kernel, planning = stored(folder)
    assert (kernel["dense_seconds"], kernel["whole"]) == pytest.approx((0.2, 1.5))
    assert kernel["per_work"] == pytest.approx(1.5, rel=0.05)
    assert planning["anew"] - planning["kept"] == pytest.approx(0.2, abs=0.02)
    assert (report.sparse_calls, torch.equal(torch.get_rng_state(), state)) == (1, True)
    assert "SDPA takes 200 ms" in report.notes[0]
    assert "timing the native kernel" in capsys.readouterr().err
    assert machine.now < 10


@pytest.mark.parametrize("change", [{"dense": 0.05}, {"host": 0.2}, {"kernel": 0.6}], ids=str)
def test_a_fast_peer_a_slow_host_or_a_slow_kernel_means_dense(machine, change, caplog):
    vars(machine).update(change)
    report, out = run(steps=2, strict=True)
    assert (report.sparse_calls, report.dense_calls) == (0, {DENSE_IS_FASTER: 1})
    assert DENSE_IS_FASTER in caplog.text
    oracle.assert_matches(out, oracle.attention(*QKV)[0])


@pytest.mark.parametrize("written", [{"min_tokens": 1000}, {"backend": "cpu"}], ids=str)
def test_what_the_user_wrote_is_not_overruled(machine, written):
    machine.kernel = 0.8
    assert run(**written)[0].sparse_calls == 1


def test_only_the_first_call_that_loses_is_intercepted(machine):
    machine.kernel, attention = 1.0, SparseAttention("rainfusion")
    with mock.patch.object(attention._engine, "attend", wraps=attention._engine.attend) as attend:
        for layer in range(3):
            attention(*QKV, grid=GRID, layer=layer)
    assert (attend.call_count, attention.report().dense_calls) == (1, {DENSE_IS_FASTER: 3})


def test_a_longer_min_tokens_holds_where_sparse_attention_would_pay(machine):
    assert run(min_tokens=4096)[0].dense_calls == {"min_tokens": 1}


@pytest.mark.parametrize(
    ("grouping", "steps", "method", "expected"),
    [
        (0.005, 4, "auto", "content"),
        (0.1, 4, "auto", "window"),
        (0.1, 50, "auto", "content"),
        (0.1, 4, "adaptive", None),
    ],
)
def test_auto_orders_by_content_wherever_that_beats_dense(machine, grouping, steps, method, expected):
    machine.grouping = grouping
    report, out = run(steps, method=method, max_error=None)
    assert report.sparse_calls == bool(expected)
    if expected:
        assert torch.equal(out, layers.sparse_attention(*QKV, grid=GRID, options={"order": expected}))


@pytest.mark.parametrize(
    ("wanted", "in_8_bits", "expected"),
    [("auto", 0.5, "8bit"), ("auto", 0.97, "full"), ("full", 0.5, "full"), ("8bit", 1.2, "8bit")],
)
def test_8_bits_are_chosen_only_by_auto_and_where_they_gain(machine, wanted, in_8_bits, expected):
    machine.in_8_bits = in_8_bits
    report, _ = run(qkv=[x.half() for x in QKV], precision=wanted, max_error=None)
    assert (report.precision, machine.plans[-1].precision) == (expected, expected)


@pytest.mark.parametrize(
    ("by_launch", "expected"), [((1, 0.8, 0.6), 2), ((1, 0.97, 1.3), 0), ((1, None, 0.9), 2), ((1, 0, 1), 0)], ids=str
)
def test_the_fastest_working_launch_setting_wins_and_near_ties_keep_the_default(machine, by_launch, expected, caplog):
    machine.by_launch = by_launch
    assert run(max_error=None)[0].sparse_calls == 1
    assert (machine.plans[-1].launch, caplog.messages) == (expected, [])


def test_a_layer_goes_dense_above_the_measured_break_even_and_stays_so_the_longer_the_more_it_lost(machine):
    machine.kernel, hard = 0.3, oracle.random_qkv(heads=1, q_len=1024)
    attention = SparseAttention(dense_first_steps=0, max_error=0.05)
    for step in range(8):
        attention.set_step(step, 8)
        attention(*QKV, grid=GRID, layer=0)
        attention(*hard, grid=GRID, layer=1)
    assert (attention.report().sparse_calls, attention.report().dense_calls) == (9, {TOO_MUCH_WORK: 7})


def test_after_a_restart_nothing_is_timed_and_the_result_is_the_same(machine):
    machine.by_launch = (1, 0.5)
    first, expected = run()
    restart()
    machine.kernel, machine.readings = 5, 0
    machine.plans.clear()
    second, out = run()
    assert (machine.readings, [plan.launch for plan in machine.plans]) == (0, [1])
    assert (torch.equal(out, expected), second.notes) == (True, first.notes)


def test_calibrating_again_finds_a_kernel_that_has_become_slow(machine):
    assert run()[0].sparse_calls == 1
    machine.kernel *= 3
    with profile.calibrating():
        run()
    restart()
    report, _ = run()
    assert report.dense_calls == {DENSE_IS_FASTER: 1}
    assert "times its work" in report.notes[0]


def test_a_neighbour_that_comes_and_goes_does_not_change_the_timings(machine, folder):
    pick = random.Random(0)
    machine.dense = machine.kernel = 0.02
    machine.slowdowns = (pick.choice([1, 1, pick.uniform(2, 5)]) for _ in itertools.count())
    run(method="rainfusion")
    assert stored(folder)[0]["whole"] == pytest.approx(1)


def test_timings_that_never_settle_serve_this_process_and_are_not_stored(machine, folder):
    machine.slowdowns = (1.1**n for n in itertools.count())
    run(method="rainfusion")
    machine.readings = 0
    run(method="rainfusion")
    assert (machine.readings, list(folder.glob("*.json"))) == (0, [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"threads": "', '"threads": "9'),
        lambda text: text.replace('"per_work": ', '"per_work": -'),
        lambda text: text.replace('"whole"', '"half"'),
    ],
)
def test_a_damaged_or_foreign_file_costs_a_new_measurement(machine, folder, damage):
    run(method="rainfusion")
    (file,), expected = folder.glob("*.json"), [timing.keys() for timing in stored(folder)]
    file.write_text(damage(file.read_text()))
    machine.readings = 0
    assert run(method="rainfusion")[0].sparse_calls == 1
    assert machine.readings > 0
    assert [timing.keys() for timing in stored(folder)] == expected


def test_a_folder_that_cannot_be_written_costs_one_measurement_in_each_process(machine, folder, caplog):
    folder.write_text("a file is in the way")
    assert run(method="rainfusion")[0].sparse_calls == 1
    machine.readings = 0
    assert (run(method="rainfusion")[0].sparse_calls, machine.readings) == (1, 0)
    assert "MINDSD_CACHE_DIR" in caplog.text


def test_writers_at_the_same_time_lose_nothing(folder):
    def write(heads):
        file = store.ProfileFile(torch.device("cpu"))
        with file.locked():
            file.add("key", PlanningTiming(tokens=1024, heads=heads, anew=1, kept=1))

    threads = [threading.Thread(target=write, args=(heads,)) for heads in range(1, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(timing["heads"] for timing in stored(folder)) == list(range(1, 7))


def test_ranks_follow_the_first_ones_profile(machine, folder, monkeypatch):
    def rank(gather_objects):
        attention = SparseAttention("rainfusion")
        attention._engine.decisions.ranks = types.SimpleNamespace(gather_objects=gather_objects)
        for layer in range(2):
            attention(*QKV, grid=GRID, layer=layer)
        return attention.report().sparse_calls

    sent, machine.kernel = [], 1.0
    assert (rank(lambda own: sent.append(own) or [own]), len(sent)) == (0, 1)
    monkeypatch.setenv("MINDSD_CACHE_DIR", str(folder / "another node"))
    machine.kernel = 0.2
    assert (rank(lambda own: [sent[0], own]), rank(lambda own: [own, sent[0]])) == (0, 2)


def test_a_patched_model_is_timed_against_its_own_attention_back_end(machine, monkeypatch):
    def quick(q, k, v, *_, **__):
        machine.spend(0.02, q.transpose(1, 2))
        return q

    monkeypatch.setattr(upstream, "dispatch_attention", quick)
    model = WanTransformer3DModel(num_attention_heads=1, attention_head_dim=16, ffn_dim=8, num_layers=1, text_dim=8)
    inputs, reasons = (torch.randn(1, 16, 1, 64, 64), torch.tensor([500.0]), torch.randn(1, 4, 8)), []
    for backend in ("native", "_native_math"):
        model.blocks[0].attn1.set_attention_backend(backend)
        with patch(model, "rainfusion") as handle, torch.no_grad():
            model(*inputs)
            reasons.append(handle.report().dense_calls)
    assert reasons == [{}, {DENSE_IS_FASTER: 1}]


def test_warmup_takes_the_timings_ahead_of_the_request(machine, monkeypatch):
    monkeypatch.setattr("mindsd_kit.sparse.warmup.MIN_ACCELERATED_TOKENS", 1024)
    pipe = load_demo_pipeline()
    handle = patch(pipe, "rainfusion")
    handle.warmup(num_frames=4)
    machine.readings = 0
    pipe(num_frames=4, num_inference_steps=1, output_type="pt")
    assert (machine.readings, handle.report().sparse_calls) == (0, 4)
    assert "measured for 1,024 tokens" in handle.report().notes[0]


def test_the_hosts_time_is_not_charged_several_times_to_a_call_with_many_heads(machine):
    machine.dense = machine.kernel = 0.03
    machine.host, machine.grouping = 0.06, 0  # as long as two heads of dense attention, and a sixth of twelve
    report, _ = run(qkv=oracle.clustered_qkv(heads=12, tokens=1024, spread=0.05), max_error=None)
    assert report.sparse_calls == 1


def test_a_registered_method_sees_only_real_calls(machine):
    grids = []

    def diagonal(q, k, *, grid, block_size, sparsity):
        grids.append(grid)
        return torch.eye(8, dtype=torch.bool)

    with mock.patch.dict(METHODS), mock.patch.dict(OPTION_READERS):
        layers.masks.register("diagonal", diagonal)
        report, _ = run(method="diagonal", max_error=None)
    assert (report.sparse_calls, grids) == (1, [(1, *GRID)])


def test_a_cpu_is_never_timed_by_a_call(folder):
    assert (run(method="rainfusion")[0].notes, folder.exists()) == ((), False)
