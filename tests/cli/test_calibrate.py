import json
import math

import pytest

from mindsd_kit import SparseAttention
from mindsd_kit.evaluate import calibrate as calibrating
from mindsd_kit.kernels.profile import clock
from mindsd_kit.patching.blocks import token_count
from mindsd_kit.sparse.engine import DENSE_IS_FASTER
from tests.support import families, oracle
from tests.support.profiles import Machine, as_an_accelerator

SMALL = ("calibrate", "--device", "cpu", "--tokens", 1024, "--heads", 1, "--head-size", 16)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDSD_CACHE_DIR", str(tmp_path / "cache"))


def test_a_real_cpu_is_timed_and_later_calls_of_that_size_or_more_use_it(mindsd, monkeypatch):
    monkeypatch.setattr(clock, "_LONGEST_RACE", 0)
    monkeypatch.setattr(clock, "_SHORTEST_RACE", 0)
    monkeypatch.setattr(clock, "_AGREEMENT", 1e9)
    data = json.loads(mindsd(*SMALL, "--json").out)
    (size,) = data["sizes"]
    assert min(size["dense_seconds"], size["anew_seconds"], size["kept_seconds"]) > 0
    assert data["stored"]
    with open(data["environment"]["profile"]) as file:
        assert json.load(file) == data["profile"]
    monkeypatch.setattr(clock, "perf_counter", None)
    attention = SparseAttention("rainfusion")
    attention(*oracle.random_qkv(q_len=1536, size=16), grid=(48, 32), layer=0)
    assert attention.report().notes[0].startswith("measured for 1,536 tokens and 2 heads")


def test_a_run_without_a_size_drops_earlier_timings(mindsd, monkeypatch):
    monkeypatch.setattr(calibrating, "usual_sizes", lambda _: [calibrating.CallSize("", 1024, 1, 16)])
    with as_an_accelerator(Machine()):
        assert "heads of 32" in mindsd("calibrate", "--tokens", 1024, "--heads", 1, "--head-size", 32, "--json").out
        renewed = mindsd("calibrate", "--json").out
    assert ("heads of 16" in renewed, "heads of 32" in renewed) == (True, False)


def test_the_expected_speed_ups_follow_from_the_timings(mindsd):
    with as_an_accelerator(Machine(grouping=0)) as machine:
        presets = json.loads(mindsd(*SMALL, "--steps", 10, "--json").out)["sizes"][0]["presets"]
        assert presets["rainfusion"]["speed_up"] == pytest.approx(1 / 0.23, rel=0.1)
        assert presets["balanced"]["speed_up"] == pytest.approx(1 / (0.2 + 0.8 * 0.33), rel=0.1)
        machine.kernel *= 10
        assert mindsd(*SMALL).out.count("1.00× dense") == 5
        attention = SparseAttention()
        attention(*oracle.random_qkv(heads=1, q_len=1024, size=16), grid=(32, 32), layer=0)
    assert attention.report().dense_calls == {DENSE_IS_FASTER: 1}


def test_a_models_size_comes_from_its_configs(mindsd, tmp_path):
    job, _ = families.build("wan")
    job.pipe.save_pretrained(tmp_path / "wan")
    for weights in (tmp_path / "wan").rglob("*.safetensors"):
        weights.unlink()
    with as_an_accelerator(Machine()):
        result = mindsd(
            "calibrate", "--model", tmp_path / "wan", "--height", 256, "--width", 256, "--frames", 13, "--json"
        )
    (size,) = json.loads(result.out)["sizes"]
    config = job.pipe.transformer.config
    assert [*size["size"].values()][1:4] == [4 * 16 * 16, config.num_attention_heads, config.attention_head_dim]


@pytest.mark.parametrize(
    "name",
    [
        "wan",
        "cogvideox_15",
        "hunyuan_video",
        "ltx",
        "mochi",
        "kandinsky",
        "cosmos",
        "flux",
        "flux_2",
        "sd3",
        "qwen_image",
        "z_image",
    ],
)
def test_the_token_count_is_that_of_a_real_call(name):
    job, expected = families.build(name)
    assert token_count(job.pipe, job.model, job.arguments) == math.prod(expected.grids[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "x", "--tokens", 2048), "keep one"),
        (("--frames", 5), "--frames needs --model"),
        (("--head-size", 64), "--head-size needs --tokens"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(mindsd, flags, message):
    result = mindsd("calibrate", *flags)
    assert (result.code, message in result.err) == (2, True)
