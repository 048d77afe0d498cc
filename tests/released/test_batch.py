"""Commit b27c8dd read the UTF-16 prompts and the config in batch/, and wrote the rest with the commands below."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mindsd_kit.cli import main
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.rows import read_requests

STORED = Path(__file__).with_name("batch")
SMALL = "generate --steps 2 --frames 1 --height 16 --width 16 --device cpu"
BATCH = (
    f"{SMALL} --pipeline tests.support.pipelines:complete_wan --prompts prompts.txt --config config.yaml "
    "--lora style.safetensors --arg max_sequence_length=8 --flow-shift 2 --seed 3 --output out"
)


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "batch"))


def run(command):
    with pytest.raises(SystemExit, match="0"):
        main(command.split())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_prompts_file_reads():
    jobs = read_requests([Request()], Path("prompts.txt"))
    assert [(job.line, job.prompt) for job in jobs] == [
        (1, "a cat"),
        (3, '一只猫, "a dog"; café'),
        (4, "{red|blue} cat"),
    ]


def test_the_batch_resumes_with_no_row_made_again(capsys, monkeypatch):
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    run(f"{BATCH} --resume --json")
    assert json.loads(capsys.readouterr().out)["skipped"] == 3
    assert contents(Path("out")) == contents(STORED / "out")


def test_a_seed_gives_the_picture_that_it_gave():
    run(f"{SMALL} --seed 7 --output now.png")
    now, then = (np.asarray(Image.open(name), dtype=int) for name in ("now.png", "seed-7.png"))
    assert np.abs(now - then).max() <= 1  # rounding to 8 bits, on another processor
