"""`mindsd plan`, for models that are only configs."""

import json
from pathlib import Path

import pytest

from tests.support import placed

GB = 10**9


@pytest.fixture(scope="module")
def a14b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a14b")
    placed.write_empty_fp8_file(folder / "fp8.safetensors", placed.write_wan_a14b_configs(folder))
    yield folder
    (folder / "fp8.safetensors").unlink()


def test_wan_a14b_fits_24_gb_at_720p(mindsd, a14b):
    result = mindsd("plan", "--model", a14b, "--memory", "24GB", "--host-memory", "64GB", "--json")
    plan = json.loads(result.out)
    assert (result.code, plan["fits"], plan["height"], plan["frames"]) == (0, True, 720, 81)
    assert 20 * GB < plan["device_bytes"] <= 24 * GB
    assert 50 * GB < plan["host_bytes"] <= 64 * GB
    sizes = {name: round(part["bytes"] / GB, 1) for name, part in plan["components"].items()}
    assert sizes == {"text_encoder": 11.4, "transformer": 28.6, "transformer_2": 28.6, "vae": 0.5}
    assert plan["components"]["transformer_2"]["placement"] == "streamed"
    assert list(plan["stages"]) == ["encode", "denoise", "decode"]


@pytest.mark.full
def test_wan_a14b_fits_12_gb_at_480p_from_fp8_files(mindsd, a14b):
    files = ["--transformer", a14b / "fp8.safetensors", "--transformer", f"transformer_2={a14b / 'fp8.safetensors'}"]
    size = ["--width", 832, "--height", 480]
    result = mindsd("plan", "--model", a14b, *files, *size, "--memory", "12GB", "--host-memory", "32GB", verbatim=True)
    assert result.code == 0
    assert result.out.splitlines()[0] == "Wan 2.2 T2V A14B at 832×480, 81 frames, on cuda"
    assert [line.split()[1] for line in result.out.splitlines() if line.startswith("transformer")] == ["14.6"] * 2
    assert result.out.endswith("It fits.\n")


@pytest.mark.full
def test_each_change_that_it_names_does_fit(mindsd, a14b):
    common = ["plan", "--model", a14b, "--memory", "6GB", "--host-memory", "64GB", "--frames", 33, "--json"]
    result = mindsd(*common)
    assert result.code == 1
    frames, sides, memory = json.loads(result.out)["fix"].split(", or ")
    for change in (frames.split()[2:], sides.split()[2:], ["--memory", "".join(memory.split()[2:4])]):
        assert mindsd(*common, *change).code == 0
    assert mindsd(*common, "--frames", int(frames.split()[-1]) + 4).code == 1


@pytest.mark.full
def test_larger_cards_more_cards_and_8_bits(mindsd, a14b):
    def placements(*flags):
        plan = json.loads(
            mindsd("plan", "--model", a14b, "--host-memory", "512GB", "--frames", 17, "--json", *flags).out
        )
        return [plan["components"][name]["placement"] for name in ("text_encoder", "transformer")], plan["vae_tiling"]

    assert placements("--memory", "80GB", "--quantize", "fp8") == (["resident", "resident"], False)
    assert placements("--memory", "32GB")[0][1] == "streamed"
    assert placements("--memory", "32GB", "--ulysses", 8)[0][1] == "in turn"
    sharded = mindsd(
        "plan", "--model", a14b, "--frames", 17, "--memory", "24GB", "--host-memory", "1TB", "--ulysses", 8
    )
    assert sharded.out.count("resident (1 of 8 shards)") == 3


@pytest.mark.full
def test_guidance_ranks_share_the_host_and_shards_that_do_not_fit_are_named(mindsd, a14b):
    Path("ranks.yaml").write_text("guidance_parallel: true\nshard_weights: true")
    result = mindsd(
        "plan", "--model", a14b, "--config", "ranks.yaml", "--memory", "24GB", "--host-memory", "256GB", "--json"
    )
    plan = json.loads(result.out)
    assert (plan["fits"], plan["host_memory"]) == (False, 128 * GB)
    assert plan["fix"].startswith("leave out shard_weights")


def test_the_demo_model_on_this_machine(mindsd):
    plan = json.loads(mindsd("plan", "--device", "cpu", "--json").out)
    assert plan["fits"]
    assert {part["placement"] for part in plan["components"].values()} == {"resident"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "24"], "--memory '24' is not an amount"),
        (["--memory", "-1GB"], "--memory '-1GB' is not an amount"),
        (["--host-memory", "0GB"], "--host-memory '0GB' must be from"),
        (["--offload"], "--offload takes the place of a plan"),
        (["--memory", "24GB", "--height", 721], "divisible by 16"),
        (["--memory", "24GB", "--device", "tpu"], "--device 'tpu'"),
    ],
)
def test_mistakes(mindsd, a14b, arguments, message):
    result = mindsd("plan", "--model", a14b, *arguments)
    assert result.code == 2
    assert message in result.err
