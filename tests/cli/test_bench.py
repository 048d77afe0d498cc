import json

import pytest

from mindsd_kit.measure import operators, pipelines, sparse_kernel, timing

SMALL = ("bench", "--tokens", 640, "--repeats", 1, "--device", "cpu")


@pytest.mark.slow
def test_times_three_checked_contenders(mindsd, monkeypatch):
    monkeypatch.setattr(sparse_kernel, "HEAD_SIZES", (64,))
    result = mindsd(*SMALL, "--only", "sparse", "--json")
    (case,) = json.loads(result.out)["cases"]
    assert result.code == 0
    *contenders, planning = case["entries"]
    assert [entry["name"] for entry in contenders] == ["dense SDPA", "FlexAttention", "mindsd-kit"]
    assert all(entry["seconds"] > 0 and entry["error"] < 1e-5 for entry in contenders)
    assert planning["seconds"] > 0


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


def test_presets_suite(mindsd, monkeypatch):
    monkeypatch.setattr(pipelines, "CLIP", {"num_frames": 4, "num_inference_steps": 1})
    monkeypatch.setattr(pipelines, "PRESETS", ("balanced", "rainfusion"))
    _, all_dense, sparse = json.loads(mindsd(*SMALL, "--only", "presets", "--json").out)["cases"][0]["entries"]
    assert all_dense["note"] == "PSNR inf to inf dB"
    assert 5 < float(sparse["note"].split()[1]) < 80


def test_unknown_suite(mindsd):
    assert "did you mean 'sparse'" in mindsd("bench", "--only", "spars").err
