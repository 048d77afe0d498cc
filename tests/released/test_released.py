"""What version 0.1.0 offered and stored, which every later version must accept. See write_fixtures.py."""

import json
import shutil
from pathlib import Path

import pytest

from mindsd_kit import load_config
from mindsd_kit.evaluate.runner import Runner
from tests.released import surface
from tests.support.demo_clips import count_work_as_time

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
CONFIGS = json.loads((HERE / "configs.json").read_text())["files"]


def breaks(released, present):
    """Why a call that suited the released parameters may not suit the present ones."""
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(present)}
    for place, (name, kind, *default) in enumerate(released):
        if kind.startswith("VAR_"):
            yield from [f"*{name} is gone"] * all(kind != other for _, other, *_ in present)
        elif name not in now:
            yield f"{name} is gone"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD") or (kind != "KEYWORD_ONLY" and now[name][0] != place):
            yield f"{name} has moved"
        elif default and now[name][2] != default:
            yield f"{name} has another default"
    known = [name for name, *_ in released]
    for name, (_, kind, default) in now.items():
        if name not in known and not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=2, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_a_break_is_noticed(present, broken):
    assert any(breaks(surface.parameters(lambda a, b=1, *, c=2: None), surface.parameters(present))) == broken


def test_names_and_signatures():
    present = surface.names()
    # It takes `video_spans` where mindiesd 3.1.0 does. CHANGELOG.md has the step.
    sparse = "mindsd_kit.compat.sparse_attention"
    present[sparse] = [parameter for parameter in present[sparse] if parameter[0] != "video_spans"]
    assert not RELEASED["names"].keys() - present.keys()
    signed = {name: released for name, released in RELEASED["names"].items() if released is not None}
    assert not [f"{name}: {problem}" for name in signed for problem in breaks(signed[name], present[name])]


def test_operator_schemas():
    assert surface.operators() == RELEASED["operators"]


def test_commands_and_flags():
    gone = RELEASED["flags"].items() - surface.flags().items()
    assert gone == {("bench --photo", True)}  # CHANGELOG.md has the step.


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.full] * name.startswith(("bench", "verify", "tune")))
        for name in RELEASED["json"]
    ],
)
def test_json_keys(command, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # `verify` would take minutes in it.
    monkeypatch.chdir(tmp_path)
    missing = set(RELEASED["json"][command]) - surface.keys(surface.run(surface.COMMANDS[command]))
    assert not {key for key in missing if not key.startswith("config.cache.")}  # `tune` may choose no cache.


# What the state's last digest was made from.
MACHINE = {
    "mindsd_kit": "0.1.0",
    "torch": "2.13.0+cpu",
    "diffusers": "0.43.0",
    "transformers": "5.27.1",
    "triton": "3.9.0",
    "python": "3.11.7",
    "system": "Linux x86_64",
    "devices": "cpu",
    "threads": 1,
    "instruction_set": "avx512",
    "dtype": "float32",
}


@pytest.mark.parametrize("threads", [1, 999], ids=["as it was", "on other threads"])
def test_an_interrupted_tune_resumes(threads, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "tuned.yaml.state", "tuned.yaml.state")
    monkeypatch.setattr(Runner, "environment", lambda _: {**MACHINE, "threads": threads})
    count_work_as_time(monkeypatch, unit=0.01)
    result = surface.run([*surface.INTERRUPTED_TUNE, "--config", str(HERE / "start.yaml")])
    progress = capsys.readouterr().err
    assert "Resuming after 3 generations" in progress
    assert result["met"]
    assert load_config("tuned.yaml").to_dict() == result["config"]
    assert ("times again" in progress) == (threads != 1)
    if "times again" not in progress:
        assert progress.count("from the earlier run") == 3
        assert [round(trial["psnr"], 2) for trial in result["trials"][:2]] == [24.95, 26.95]


def released_part(present, released):
    if isinstance(released, dict):
        return {key: released_part(present[key], value) for key, value in released.items()}
    return present


@pytest.mark.parametrize("name", CONFIGS)
def test_configs_keep_their_meaning(name):
    config = load_config(HERE / name)
    assert released_part(config.to_dict(), CONFIGS[name]) == CONFIGS[name]
    assert load_config(CONFIGS[name]) == config  # as a report or a batch recorded it
    assert (config.precision, config.compile, config.guidance_parallel) == ("full", False, False)


@pytest.mark.parametrize("name", ["quality", "balanced", "fast", "rainfusion"])
def test_presets_stay_attention_only_and_at_full_precision(name):
    config = load_config(name)
    assert (config.cache, config.precision, config.compile) == (None, "full", False)
