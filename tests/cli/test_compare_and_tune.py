import json
import subprocess
import sys
from pathlib import Path

import pytest

import mindsd_kit
from mindsd_kit.evaluate.runner import Runner
from tests.support import pipelines
from tests.support.demo_clips import SMALL, SMALL_FLAGS, SPARSE, count_work_as_time, demo

JOB = (*SMALL_FLAGS, "--config", "sparse.yaml", "--device", "cpu")
TUNE = ("tune", *JOB, "--prompts", "prompts.txt", "--budget", 8, "--output", "my.yaml")
INPUTS = {"sparse.yaml", "prompts.txt"}


@pytest.fixture(autouse=True)
def _inputs(mindsd, monkeypatch):
    count_work_as_time(monkeypatch)
    Path("sparse.yaml").write_text(json.dumps(SPARSE))
    Path("prompts.txt").write_text("a red circle moving left\n\na blue square moving up\n")


def written():
    return {path.name for path in Path().iterdir()} - INPUTS


def test_compare_gives_what_the_function_gives(mindsd):
    code, out, err = mindsd("compare", *JOB, "--prompt", "a blue square", "--seed", 3, "--fps", 8, "--json")
    expected = mindsd_kit.compare(demo(), SPARSE, prompt="a blue square", seed=3, **SMALL)
    assert code == 0
    data, wanted = json.loads(out), {"output": "mindsd-1.html", **expected.to_dict(), "name": "sparse.yaml"}
    del data["report"]["seconds_by_stage"], wanted["report"]["seconds_by_stage"]  # These are by the real clock.
    assert data == wanted
    assert data["seconds_by_stage"]["dense"] == {"encode": 0, "denoise": expected.dense_seconds.total, "decode": 0}
    assert "Where the time goes" in Path("mindsd-1.html").read_text(encoding="utf-8")
    assert "[3/3]" in err
    assert 'data-interval="125.0"' in Path("mindsd-1.html").read_text(encoding="utf-8")


def test_compare_prints_its_figures_and_overwrites_on_request(mindsd):
    Path("page.html").write_text("mine")
    code, out, _ = mindsd("compare", *JOB, "--output", "page.html", "--overwrite")
    assert code == 0
    for label in ("denoising   4.00×", "end to end", "warm-up", "attention's share", "PSNR", "SSIM", "worst frame"):
        assert label in out
    assert Path("page.html").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_compare_takes_several_configs(mindsd):
    code, out, err = mindsd("compare", *JOB, "--config", "dense", "--json")
    found = [(each["name"], each["speed_up"], each["identical"]) for each in json.loads(out)["comparisons"]]
    assert (code, found) == (0, [("sparse.yaml", 4, False), ("dense", 1, True)])
    assert "[5/5]" in err


@pytest.mark.parametrize("command", ["compare", "tune"])
def test_compile_reaches_the_config(mindsd, monkeypatch, command):
    def refuse(runner, config):
        raise mindsd_kit.MindsdError(f"compile is {config.compile}")

    monkeypatch.setattr(Runner, "patched", refuse)
    assert "compile is True" in mindsd(command, *JOB, "--compile").err


def test_tune_resumes_after_ctrl_c_and_cleans_up(mindsd, monkeypatch):
    generate, turns = Runner.generate, iter(range(100))

    def interrupted(runner, call):
        if next(turns) == 3:
            raise KeyboardInterrupt
        return generate(runner, call)

    monkeypatch.setattr(Runner, "generate", interrupted)
    code, _, err = mindsd(*TUNE, "--psnr", 15)
    assert (code, written()) == (130, {"my.yaml.state"})
    assert "same command" in err
    assert "the prompts or their settings changed" in mindsd(*TUNE, "--psnr", 15, "--seed", 1).err

    code, out, err = mindsd(*TUNE, "--psnr", 15, "--json")
    assert (code, written()) == (0, {"my.yaml"})
    assert err.count("from the earlier run") == 3
    assert mindsd_kit.load_config("my.yaml").to_dict() == json.loads(out)["config"]
    assert "a blue square moving up" in Path("my.yaml").read_text(encoding="utf-8")


def test_tune_says_when_it_finds_nothing(mindsd):
    Path("sparse.yaml").write_text("{min_tokens: 1000000, cache: {threshold: 1000}}")  # Only the cache can skip.
    code, out, _ = mindsd(*TUNE, "--psnr", 99)
    assert code == 1
    assert "The target of 99 dB cannot be met" in out
    assert "No config was written" in out
    assert written() == {"my.yaml.state"}


def test_tune_names_the_line_of_a_missing_image(mindsd):
    pipelines.complete_wan(image_to_video=True).save_pretrained("wan")
    Path("prompts.txt").write_text('\n{"prompt": "a cat", "image": "cat.png"}\n')
    code, _, err = mindsd(*TUNE, "--model", "wan")
    assert code == 2
    assert "prompts.txt:2: image cat.png cannot be read" in err
    assert "Loading" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("compare", "--output", "page.png"), "end the name with .html"),
        (("compare", "--output", "nowhere/page.html"), "no folder"),
        (("compare", "--guidance", 3), "--guidance is not taken"),
        (("compare", "--height", 30), "height=30"),
        (("tune", "--output", "sparse.yaml"), "--overwrite"),
        (("tune", "--psnr", "nan"), "psnr nan"),
        (("tune", "--budget", 2), "from 8 to 200"),
        (("tune", "--prompts", "none.txt"), "none.txt"),
        (("tune", "--fps", 8), "--fps 8"),
        (("tune", "--height", 30), "height=30"),
    ],
)
def test_a_mistake_is_one_message(mindsd, arguments, message):
    code, out, err = mindsd(*arguments)
    assert (code, out, written()) == (2, "", set())
    assert message in err


@pytest.mark.parametrize("command", ["compare", "tune"])
def test_torchrun_is_refused(mindsd, monkeypatch, command):
    monkeypatch.setenv("WORLD_SIZE", "2")
    code, _, err = mindsd(command, *JOB)
    assert code == 2
    assert "one process" in err


@pytest.mark.parametrize("command", ["compare", "tune"])
def test_help_needs_no_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mindsd_kit", command, "--help"],
        capture_output=True,
        text=True,
        check=True,
        cwd=Path(mindsd_kit.__file__).parents[1],
    )
    assert "--lora" in done.stdout
    assert "torch" not in done.stderr
