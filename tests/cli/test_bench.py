import json

import pytest
from PIL import Image

from mindsd_kit.measure import timing
from mindsd_kit.measure.bench import operators, sparse_call, sparse_kernel
from mindsd_kit.measure.quality import curves

SMALL = ("bench", "--tokens", 640, "--repeats", 1, "--device", "cpu")


@pytest.mark.slow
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
    ("suite", "words"),
    [
        ("full", "5 of 5 blocks kept"),
        ("half", "torch.bfloat16"),
        ("adaptive", "% of the call"),
        ("block", "of the dense work"),
        ("scale", "µs a block"),
    ],
)
def test_sparse_suites(mindsd, monkeypatch, suite, words):
    monkeypatch.setattr(sparse_call, "WAN_BLOCK", {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32})
    monkeypatch.setattr(timing, "_SECONDS_PER_REPEAT", 0)
    result = mindsd(*SMALL, "--only", suite)
    assert result.code == 0
    assert words in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "x"), "--model needs --quality"),
        (("--quality", "--only", "roll"), "--only is not for --quality"),
        (("--quality", "--output", "plot.txt"), "end the name with .png"),
        (("--quality", "--photo", "absent.png"), "--photo absent.png cannot be read"),
        (("--quality", "--fps", 8), "--fps has no use"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(mindsd, flags, message):
    result = mindsd("bench", *flags)
    assert result.code == 2
    assert message in result.err


@pytest.mark.slow
def test_quality_gives_tables_and_a_plot(mindsd, monkeypatch, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    from mindsd_kit.measure.quality import capture

    model = Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=3, num_attention_heads=2)).eval()
    monkeypatch.setattr(capture, "load_vision_model", lambda: model)
    monkeypatch.setattr(capture, "PHOTO_SIDE", 14 * 20)
    monkeypatch.setattr(capture, "_LAYERS", 1)
    job = ("--prompt", "a red circle", "--frames", 4, "--steps", 2, "--repeats", 1, "--output", tmp_path / "plot.png")
    result = mindsd("bench", "--quality", *job, "--json")
    data = json.loads(result.out)
    assert [(source["tokens"], source["heads"]) for source in data["attention"]] == [(1024, 2), (401, 6)]
    assert {point["method"] for point in data["attention"][0]["points"]} == {v.name for v in curves.VARIANTS}
    assert list(data["generations"]) == ["2 steps", "4 steps"]
    assert Image.open(tmp_path / "plot.png").width > 500
    assert "at equal time" in mindsd("bench", "--quality", *job, "--overwrite").out


def test_unknown_suite(mindsd):
    assert "did you mean 'sparse'" in mindsd("bench", "--only", "spars").err
