import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mindsd_kit import MindsdError
from mindsd_kit.generation import running, session
from mindsd_kit.generation.batch import fingerprints, results
from mindsd_kit.generation.batch.folder import BatchFolder
from mindsd_kit.generation.io import encoding, output_files
from mindsd_kit.generation.request import Request
from mindsd_kit.loading import factories
from mindsd_kit.loading.identity import checkpoint_digest
from mindsd_kit.loading.resolve import resolve
from mindsd_kit.loading.spec import ModelSpec
from tests.support import checkpoints, pipelines
from tests.support.commands import last_flag_wins
from tests.support.disk import full_disk
from tests.support.marks import needs_ulysses

SMALL = ("--steps", 1, "--frames", 1, "--height", 16, "--width", 16, "--device", "cpu")
BATCH = ("generate", "--prompts", "jobs.jsonl", "--output", "out/", *SMALL)
FAILING = ("--pipeline", "tests.support.failing_demo:build")
COLOURS = ["red", "green", "blue"]


class Killed(BaseException):
    """Passes every handler of errors."""


@pytest.fixture
def made(mindsd, monkeypatch):
    """The prompts that have been generated, from a file with one row for each colour."""
    prompts, run = [], running.run
    monkeypatch.setattr(running, "run", lambda *given: (prompts.append(given[1]["prompt"]), run(*given))[1])
    write_rows(*COLOURS)
    return prompts


def write_rows(*rows):
    rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
    Path("jobs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def records(name="results"):
    return [json.loads(line) for line in Path(f"out/{name}.jsonl").read_text().splitlines()]


def contents():
    return {file.name: file.read_bytes() for file in Path("out").iterdir() if file.suffix in encoding.SUFFIXES}


def assert_complete(prompts):
    assert [(record["row"], record["status"], record["prompt"]) for record in records()] == [
        (number, "done", prompt) for number, prompt in enumerate(prompts, 1)
    ]
    assert sorted(os.listdir("out")) == sorted([*(record["output"] for record in records()), "results.jsonl"])


def test_rows_equal_single_runs_and_the_model_loads_once(mindsd, made, monkeypatch):
    loads, load = [], session.load
    monkeypatch.setattr(session, "load", lambda *given: (loads.append(given), load(*given))[1])
    write_rows("red", {"prompt": "blue", "seed": 5, "size": "32x24", "frames": 3})
    result = mindsd(*BATCH, "--resume", "--json", "--config", "rainfusion")
    summary = {"output": "out", "results": "out/results.jsonl", "rows": 2, "generated": 2, "skipped": 0, "failed": 0}
    assert (result.code, json.loads(result.out), len(loads)) == (0, summary, 1)
    assert "[####################] 2/2, 0:00:00 left" in result.err
    assert_complete(["red", "blue"])

    alone = ("--prompt", "blue", "--seed", 5, "--width", 32, "--height", 24, "--frames", 3, "--config", "rainfusion")
    single, record = json.loads(mindsd("generate", *SMALL, *alone, "--json").out), records()[1]
    assert Path(single["output"]).read_bytes() == Path("out", record["output"]).read_bytes()
    for report in (record["report"], single["report"]):
        assert list(report.pop("seconds_by_stage")) == ["encode", "denoise", "decode"]
    assert (record["version"], record["report"]) == (1, single["report"])

    assert json.loads(mindsd(*BATCH, "--resume", "--json", "--config", "rainfusion").out)["skipped"] == 2
    assert len(loads) == 2  # the batch and the single run


def test_a_terminal_gets_a_live_bar_and_text_stays_text(mindsd, made, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = mindsd(*BATCH, "--output", "[red]:cat:")
    assert "so far" in result.err
    assert result.err.count("[red]:cat:/") == 3


def test_failing_rows_are_recorded_and_tried_again(mindsd, made):
    Path("fault.json").write_text('{"pass": 1, "times": 2}')  # It is tried again once.
    write_rows("red", {"prompt": "green", "height": 15}, "blue")
    result = mindsd(*BATCH, *FAILING)
    assert result.code == 1
    assert "jobs.jsonl:1: out of memory" in result.out
    assert [record["status"] for record in records()] == ["failed", "failed", "done"]
    assert [record["out_of_memory"] for record in records()[:2]] == [True, False]
    assert "height=15" in records()[1]["error"]

    Path("fault.json").unlink()
    write_rows(*COLOURS)
    assert mindsd(*BATCH, *FAILING, "--resume").code == 0
    assert made == ["red", "red", "green", "blue", "green", "red"]
    assert_complete(COLOURS)


def test_images_are_found_beside_the_file_and_their_content_counts(mindsd, made):
    pipelines.complete_wan(image_to_video=True).save_pretrained("wan")
    Path("in").mkdir()
    write_rows({"prompt": "a cat", "image": "cat.png"}, {"prompt": "a dog", "image": "dog.png"})
    command = (*BATCH, "--model", "wan", "--resume", "--prompts", Path("jobs.jsonl").rename("in/jobs.jsonl"))
    Image.new("RGB", (16, 16), "red").save("in/dog.png")
    assert mindsd(*command).code == 1
    assert "in/cat.png cannot be read" in records()[0]["error"]
    Image.new("RGB", (16, 16), "red").save("in/cat.png")
    assert mindsd(*command).code == 0
    Image.new("RGB", (16, 16), "blue").save("in/dog.png")
    assert mindsd(*command).code == 0
    assert made == ["a dog", "a cat", "a dog"]


def test_edited_rows_are_made_again_and_moved_ones_are_not(mindsd, made):
    mindsd(*BATCH)
    before = contents()
    write_rows("red", "white", "red", "blue")
    result = mindsd(*BATCH, "--resume")
    assert made[3:] == ["white", "red"]
    assert "made again: line 2." in result.err
    assert [record["prompt"] for record in records()] == ["red", "white", "red", "blue"]
    assert [record["prompt"] for record in records("superseded")] == ["green"]
    assert before.items() < contents().items()

    write_rows("blue", "green", "red")
    assert mindsd(*BATCH, "--resume").code == 0
    assert len(made) == 5
    assert {record["output"] for record in records()} == set(before)

    for changed in (("--seed", 1), ("--config", "fast"), ("--flow-shift", 2)):
        made.clear()
        mindsd(*BATCH, "--resume", *changed)
        assert len(made) == 3


def test_no_file_is_overwritten_without_the_flag(mindsd, made):
    mindsd(*BATCH)
    before = contents()
    refused = mindsd(*BATCH)
    assert (refused.code, len(made)) == (2, 3)
    assert "--resume" in refused.err

    retouched, deleted, _ = (Path("out", record["output"]) for record in records())
    retouched.write_text("retouched")
    deleted.unlink()
    assert mindsd(*BATCH, "--resume").code == 0
    assert (made[3:], retouched.read_text()) == (["red", "green"], "retouched")
    Path("out", records()[0]["output"]).unlink()

    assert mindsd(*BATCH, "--overwrite").code == 0
    assert (made[5:], contents()) == (COLOURS, before)


@pytest.mark.parametrize(
    ("owner", "function", "again"),
    [
        (encoding, "encode", ["green", "blue"]),
        (results, "append", ["green", "blue"]),
        (output_files, "publish", ["blue"]),
    ],
)
def test_a_crash_between_the_steps_of_saving_a_row(mindsd, made, monkeypatch, owner, function, again):
    real = getattr(owner, function)

    def die_in_the_second_row(*given):
        if len(made) < 2:
            return real(*given)
        if function == "encode":
            given[1].write_text("half a picture")
        if function == "append":
            with given[0].open("ab") as file:
                file.write('{"version": 1, "prompt": "猫'.encode()[:-1])
        raise Killed

    with monkeypatch.context() as patcher:
        patcher.setattr(owner, function, die_in_the_second_row)
        with pytest.raises(Killed):
            mindsd(*BATCH)
    assert len(contents()) == 1
    assert mindsd(*BATCH, "--resume").code == 0
    assert made[2:] == again
    assert_complete(COLOURS)


def test_an_overwrite_that_is_killed_leaves_no_old_file_under_a_name(mindsd, made, monkeypatch):
    write_rows(*({"prompt": "red", "name": name} for name in "abc"))
    mindsd(*BATCH)
    old = contents()
    write_rows(*({"prompt": "blue", "name": name} for name in "abc"))

    def die_in_the_second_row(*given, encode=encoding.encode):
        if len(made) == 5:
            raise Killed
        encode(*given)

    monkeypatch.setattr(encoding, "encode", die_in_the_second_row)
    with pytest.raises(Killed):
        mindsd(*BATCH, "--overwrite")
    assert list(contents()) == ["a.png"]
    assert Path("out/.mindsd/c.png.old").read_bytes() == old["c.png"]
    assert mindsd(*BATCH, "--resume").code == 0
    assert_complete(["blue"] * 3)
    assert {name: b'"blue"' in data for name, data in contents().items()} == dict.fromkeys(old, True)


@pytest.mark.parametrize("flags", [("--model", "wan"), ("--pipeline", "my:build")])
def test_rows_are_made_again_after_the_weights_changed(mindsd, made, monkeypatch, flags):
    pipe = pipelines.complete_wan()
    monkeypatch.setattr(factories, "build", lambda _: pipe)
    write_rows("a cat")

    def resume_with(bias, *more):
        torch.nn.init.constant_(pipe.transformer.blocks[1].attn1.to_q.bias, bias)
        pipe.save_pretrained("wan")
        return mindsd(*BATCH, *flags, "--resume", *more).err

    resume_with(0)
    first = records()
    assert "weights or configs have changed" in resume_with(1)
    assert (len(made), records("superseded")) == (2, first)
    assert "1 of the finished rows ran in float32, and this run is in bfloat16" in resume_with(0, "--dtype", "bf16")
    assert (len(made), records()) == (2, first)


def test_what_identifies_a_checkpoint(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--a--wan/snapshots" / ("0" * 40)
    (pipe := pipelines.complete_wan()).save_pretrained(snapshot)
    resolved = resolve(ModelSpec(str(snapshot)))
    first = checkpoint_digest(resolved)

    pipe.transformer.save_pretrained(snapshot / "transformer", variant="fp16")
    shutil.rmtree(snapshot / "vae")
    pipe.vae.save_pretrained(snapshot / "vae", safe_serialization=False, max_shard_size="20KB")
    assert checkpoint_digest(resolved) == first

    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    resolved.checkpoint.parts = {name: part._replace(repo="a/wan") for name, part in resolved.checkpoint.parts.items()}
    assert checkpoint_digest(resolved) == first

    type(pipe.scheduler).from_config(pipe.scheduler.config, num_train_timesteps=9).save_config(snapshot / "scheduler")
    assert checkpoint_digest(resolved) != first


def test_a_full_disk(mindsd, made, monkeypatch):
    def no_room_for_the_second(frames, staged, *rest, encode=encoding.encode):
        encode(frames, staged, *rest)
        if len(made) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(encoding, "encode", no_room_for_the_second)
    assert mindsd(*BATCH).code == 1
    assert "No space left" in records()[1]["error"]
    assert len(os.listdir("out")) == 3

    # Now the system itself refuses the write, in the middle of a record.
    kept = sum(len(line) for line in Path("out/results.jsonl").read_bytes().splitlines(True) if b'"done"' in line)
    with full_disk(kept + 100):
        result = mindsd(*BATCH, "--resume")
    assert result.code == 2
    assert "make room" in result.err
    assert ([record["prompt"] for record in records()], len(os.listdir("out"))) == (["red", "blue"], 3)

    assert mindsd(*BATCH, "--resume").code == 0
    assert made[3:] == ["green", "green"]
    assert_complete(COLOURS)


def test_a_second_run_is_kept_out(mindsd, made):
    with BatchFolder(Path("out"), resume=True, overwrite=False).held():
        result = mindsd(*BATCH, "--resume")
    assert (result.code, made) == (2, [])
    assert "in use" in result.err


def test_a_run_that_finished_since_the_first_check_keeps_its_records(mindsd, made):
    late = BatchFolder(Path("out"), resume=False, overwrite=False)
    late.check()
    assert mindsd(*BATCH).code == 0
    with pytest.raises(MindsdError, match="add --resume"), late.held():
        pytest.fail("the folder was taken")
    assert_complete(COLOURS)


def test_version_1_stays_readable(mindsd, made):
    job = Request(prompt="red", steps=1, frames=1, height=16, width=16)
    assert fingerprints.of_requests([job], ModelSpec(), "Balanced", []) == ["9004f04d64d8779bc9a7ce8d9bfa0615"]
    Path("out").mkdir()
    Path("out/0001.png").write_text("old")
    Path("out/results.jsonl").write_text(
        '{"version": 1, "row": 1, "line": 1, "status": "done", "output": "0001.png", "bytes": 3, '
        '"fingerprint": "9004f04d64d8779bc9a7ce8d9bfa0615"}\r\n'
    )
    assert mindsd(*BATCH, "--resume").code == 0
    assert made == ["green", "blue"]


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"version": 2}', "upgrade"), ("my notes", "not a record"), ('{"version": 1}', "not a record")],
)
def test_a_results_file_that_is_not_ours_is_left_alone(mindsd, made, line, message):
    Path("out").mkdir()
    Path("out/results.jsonl").write_text(f"\n{line}\n")
    result = mindsd(*BATCH, "--resume")
    assert (result.code, Path("out/results.jsonl").read_text()) == (2, f"\n{line}\n")
    assert "results.jsonl:2: " in result.err
    assert message in result.err


@pytest.mark.parametrize(
    ("last_row", "arguments", "message"),
    [
        ("red", ("generate", "--resume"), "add --prompts"),
        ("red", ("generate", "--prompts", "jobs.jsonl"), "add --output"),
        ("red", (*BATCH, "--output", "clip.mp4"), "name a folder"),
        ("red", (*BATCH, "--output", "jobs.jsonl"), "name a folder"),
        ({"prompt": " ", "seed": 1}, BATCH, "jobs.jsonl:2: the row has no prompt"),
        ("a zebra", BATCH, "jobs.jsonl:2: prompt 'a zebra'"),
        ({"prompt": "red", "guidance": 2}, BATCH, "jobs.jsonl:2: guidance"),
    ],
)
def test_refused_before_the_model_loads(mindsd, monkeypatch, last_row, arguments, message):
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    write_rows("red", last_row)
    result = mindsd(*arguments)
    assert (result.code, os.listdir()) == (2, ["jobs.jsonl"])
    assert message in result.err


def launch(root, *arguments, processes=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
    launcher = [*torchrun, f"--master-port={port}"] if processes > 1 else []
    environment = {**os.environ, "PYTHONPATH": str(root), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, *launcher, "-m", "mindsd_kit", *last_flag_wins(arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


@pytest.mark.full
def test_kill_9(mindsd, made, pytestconfig):
    Path("fault.json").write_text('{"pass": 3, "kill": true}')
    assert launch(pytestconfig.rootpath, *BATCH, *FAILING, "--frames", 3).returncode == -signal.SIGKILL
    Path("fault.json").unlink()
    assert mindsd(*BATCH, *FAILING, "--frames", 3, "--resume").code == 0
    assert made == ["blue"]
    assert_complete(COLOURS)


@pytest.mark.full
@pytest.mark.parametrize("batch", [False, True])
def test_guidance_parallel_makes_what_one_process_makes(mindsd, pytestconfig, batch):
    model = checkpoints.save("Wan 2.1 T2V", Path("wan"))
    command = ("generate", "--model", model, "--steps", 2, "--height", 32, "--width", 32, "--frames", 1, "--json")
    assert mindsd(*command, "--prompt", "a cat", "--output", "alone.png").code == 0
    Path("rows.csv").write_text("prompt,name\na cat,shared\n")
    job = ("--prompts", "rows.csv", "--output", ".") if batch else ("--prompt", "a cat", "--output", "shared.png")
    result = launch(pytestconfig.rootpath, *command, *job, "--guidance-parallel", processes=2)
    assert result.returncode == 0, result.stderr[-6000:]
    data = json.loads(Path("results.jsonl").read_text() if batch else result.stdout)
    assert "covers 2 ranks" in data["report"]["notes"]
    assert np.array_equal(Image.open("shared.png"), Image.open("alone.png"))


@pytest.mark.full
@pytest.mark.parametrize(("processes", "degree"), [(2, 1), pytest.param(4, 2, marks=needs_ulysses)])
def test_torchrun_shares_rows_and_outlives_a_failure_on_one_rank(mindsd, made, pytestconfig, processes, degree):
    prompts = [*COLOURS, "white", "yellow"]
    write_rows(*prompts)
    tries = 2 if degree == 1 else 1  # A rank that works alone tries again.
    Path("fault.json").write_text(json.dumps({"pass": 1, "rank": processes - 1, "times": tries}))
    result = launch(pytestconfig.rootpath, *BATCH, *FAILING, "--json", "--ulysses", degree, processes=processes)
    assert result.returncode == 1
    assert json.loads(result.stdout or "{}").get("generated") == 4, result.stderr[-6000:]
    assert [record["status"] for record in records()] == ["done", "failed", "done", "done", "done"]
    assert "out of memory" in records()[1]["error"]
    assert f"rank {degree} [####################] 2/2" in result.stderr
    assert ("covers 2 ranks" in records()[3]["report"]["notes"]) == (degree == 2)

    Path("fault.json").unlink()
    assert mindsd(*BATCH, *FAILING, "--resume").code == 0
    assert made == ["green"]
    assert_complete(prompts)
    mindsd(*BATCH, *FAILING, "--output", "alone")
    for name in contents():
        shared, alone = (np.asarray(Image.open(Path(folder, name)), dtype=int) for folder in ("out", "alone"))
        assert np.abs(shared - alone).max() <= 1  # rounding to 8 bits
