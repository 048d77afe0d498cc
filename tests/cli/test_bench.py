import functools
import json
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image

from mindsd_kit.evaluate import timing
from mindsd_kit.evaluate.bench import models, operators, sparse_call, sparse_kernel, steps
from mindsd_kit.evaluate.quality import curves
from mindsd_kit.kernels.attention import cpu
from mindsd_kit.kernels.attention.kernels import ATTENTION
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.sparse.engine import TOO_MUCH_WORK
from tests.support.profiles import assumed_timings

SMALL = ("bench", "--tokens", 640, "--repeats", 1, "--device", "cpu")


@pytest.mark.full
def test_times_three_checked_contenders(mindsd, monkeypatch):
    monkeypatch.setattr(sparse_kernel, "HEAD_SIZES", (64,))
    result = mindsd(*SMALL, "--only", "sparse", "--json")
    (case,) = json.loads(result.out)["cases"]
    assert result.code == 0
    contenders, extras = case["entries"][:3], case["entries"][3:]
    assert [entry["name"] for entry in contenders] == ["dense SDPA", "FlexAttention", "mindsd-kit"]
    assert all(entry["seconds"] > 0 and entry["error"] < 1e-5 for entry in contenders)
    assert [entry["name"] for entry in extras] == ["rainfusion planning", "adaptive planning", "multiply-add peak"]
    assert "% of the peak" in contenders[2]["note"]


def test_a_wrong_result_is_not_timed_and_fails_the_run(mindsd, monkeypatch):
    monkeypatch.setattr(sparse_kernel, "block_sparse_attention", lambda q, *_: q)
    monkeypatch.setattr(sparse_kernel._Problem, "flex", lambda self: 1 / 0)
    result = mindsd(*SMALL, "--only", "sparse")
    assert result.code == 1
    assert "WRONG" in result.out
    assert " ms" not in result.out


def test_installed_peers_are_checked_and_timed(mindsd, monkeypatch, tmp_path):
    """SageAttention is a wrong stand-in. On a CPU, comfy-kitchen has plain torch for sol_attn, and no 8-bit kernel."""
    pytest.importorskip("comfy_kitchen")
    (tmp_path / "sageattention.py").write_text("def sageattn(q, k, v, tensor_layout): return q")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sageattention", raising=False)
    monkeypatch.setattr(sparse_kernel, "_PEERS_DEVICE", "cpu")
    monkeypatch.setattr(sparse_kernel._Problem, "flex", lambda self: 1 / 0)  # It would compile.
    monkeypatch.setattr(sparse_kernel, "HEAD_SIZES", (128,))
    monkeypatch.setattr(timing, "_SECONDS_PER_REPEAT", 0)
    result = mindsd(*SMALL, "--only", "sparse", "--dtype", "bfloat16", "--json")
    del sys.modules["sageattention"]
    wrong, missing, sol_attn = json.loads(result.out)["cases"][0]["entries"][2:5]
    assert [(peer["seconds"], peer["note"][:5]) for peer in (wrong, missing)] == [(None, "WRONG"), (None, "did n")]
    assert (result.code, sol_attn["seconds"] > 0, sol_attn["error"] < 1) == (0, True, True)


def test_precision_suite(mindsd):
    result = mindsd(*SMALL, "--only", "precision")
    assert (result.code, result.out.count("cpu back end")) == (0, 6)


def test_operator_suites(mindsd, monkeypatch):
    monkeypatch.setattr(operators, "SAM_SIDE", 6)
    monkeypatch.setattr(operators, "SWIN_SHAPE", (2, 8, 8, 4))
    monkeypatch.setattr(timing, "_SECONDS_PER_REPEAT", 0)
    result = mindsd(*SMALL, "--only", "relpos", "--only", "roll", "--only", "fused", "--only", "overhead", "--json")
    cases = json.loads(result.out)["cases"]
    assert (result.code, len(cases)) == (0, 7)
    assert all(case["entries"][1]["speed_up"] > 0 for case in cases)


@pytest.mark.parametrize(
    ("suite", "contenders", "most_error"),
    [
        ("full", ["dense SDPA", "mindsd-kit"], 1e-5),
        ("half", ["torch.float32", "torch.float16", "torch.bfloat16"], 2**-8),
        ("adaptive", ["dense SDPA", "mindsd-kit"], 1e-5),
        ("block", ["unpatched", "mindsd-kit"], 0.1),
        ("scale", ["64 tokens", "640 tokens"], 1e-5),
    ],
)
def test_sparse_suites(mindsd, monkeypatch, suite, contenders, most_error):
    monkeypatch.setattr(sparse_call, "WAN_BLOCK", {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32})
    monkeypatch.setattr(timing, "_SECONDS_PER_REPEAT", 0)
    result = mindsd(*SMALL, "--only", suite, "--json")
    case = json.loads(result.out)["cases"][0]
    first, *_, last = entries = case["entries"][: len(contenders)]
    assert (result.code, case["passed"], [entry["name"] for entry in entries]) == (0, True, contenders)
    assert 0 < last["error"] < most_error
    assert last["speed_up"] == (pytest.approx(first["seconds"] / last["seconds"]) if first["is_baseline"] else None)


@pytest.mark.parametrize(
    "name", ["Wan 1.3B", *(pytest.param(name, marks=pytest.mark.full) for name in ("Hunyuan", "FLUX"))]
)
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_model_suite(mindsd, monkeypatch, name):
    monkeypatch.setattr(steps, "CALLS", [])
    monkeypatch.setattr(models, "MODELS", [model._replace(heads=1) for model in models.MODELS if name in model.name])
    result = mindsd("bench", "--only", "model", "--tokens", 1024, "--repeats", 1, "--device", "cpu", "--json")
    (case,) = json.loads(result.out)["cases"]
    stock, patched = case["entries"]
    assert (result.code, stock["speed_up"]) == (0, 1)
    assert patched["speed_up"] == pytest.approx(stock["seconds"] / patched["seconds"])
    assert 0 < patched["error"] < 0.1
    assert patched["note"].startswith("sparse on cpu")


def test_timed_steps_are_whole_cycles_of_ordering_and_measuring(monkeypatch):
    """The CPU kernel stands in, with a GPU's traits. A fresh plan takes 1 s here, and all else nothing."""
    traits = Traits((64, 32), 0, 0)
    monkeypatch.setattr(ATTENTION, "kernels", [replace(cpu.KERNELS[0], traits=lambda *_: traits)])

    def fresh_plans(engine):
        return sum(count for kind, count in engine.activity.items() if kind[-1] is True)

    def timed(device, run_step, step):
        if not isinstance(run_step, functools.partial):
            return 2
        before = fresh_plans(engine := run_step.args[0])
        run_step(step)
        return fresh_plans(engine) - before

    monkeypatch.setattr(steps, "timed", timed)
    with assumed_timings(per_work=1.1):
        sparse, worst = steps._calls(timing.BenchSetup(torch.device("cpu"), torch.float32, None, 1), 1024, 1)
    assert [case.entries[1].seconds for case in (sparse, worst)] == [1 / 8, 1 / 24]
    assert "dense:" not in sparse.entries[1].note
    assert TOO_MUCH_WORK in worst.entries[1].note


def test_a_wrong_result_over_steps_is_not_timed(mindsd, monkeypatch):
    monkeypatch.setattr(steps, "CALLS", [(640, 1)])
    monkeypatch.setattr(models, "MODELS", [])
    monkeypatch.setattr(steps, "attend_as_configured", lambda engine, q, *_: q * torch.nan)
    result = mindsd(*SMALL, "--only", "model")
    assert (result.code, result.out.count("WRONG"), result.out.count(" ms")) == (1, 2, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "x"), "--model needs --quality"),
        (("--quality", "--only", "roll"), "--only is not for --quality"),
        (("--quality", "--output", "plot.txt"), "end the name with .png"),
        (("--quality", "--fps", 8), "--fps has no use"),
        (("--quality", "--only", "limits", "--repeats", 2), "--repeats is for timing the methods"),
        (("--quality", "--overwrite"), "--overwrite replaces the plot"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(mindsd, flags, message):
    result = mindsd("bench", *flags)
    assert result.code == 2
    assert message in result.err


@pytest.mark.full
def test_quality_gives_tables_and_a_plot(mindsd, monkeypatch, tmp_path):
    from mindsd_kit.evaluate.quality import capture

    monkeypatch.setattr(capture, "_LAYERS", 1)
    job = ("--prompt", "a red circle", "--frames", 4, "--steps", 2, "--repeats", 1, "--output", tmp_path / "plot.png")
    result = mindsd("bench", "--quality", *job, "--json")
    data = json.loads(result.out)
    assert [(source["tokens"], source["heads"]) for source in data["attention"]] == [(1024, 2)]
    assert {point["method"] for point in data["attention"][0]["points"]} == {v.name for v in curves.VARIANTS}
    assert list(data["generations"]) == ["2 steps", "4 steps"]
    assert Image.open(tmp_path / "plot.png").width > 500
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "at equal time" in mindsd("bench", "--quality", *job[:-2], "--only", "methods").out


def test_unknown_suite(mindsd):
    assert "did you mean 'sparse'" in mindsd("bench", "--only", "spars").err
