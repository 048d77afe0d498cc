import json
import os
import socket
import subprocess
import sys

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from mindsd_kit import MindsdError, patch, quantize
from tests.support import families, pipelines
from tests.support.marks import needs_ulysses


def launch(folder, root, *arguments, processes=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "PYTHONPATH": str(root), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-m", "torch.distributed.run", *place, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)


def torchrun(folder, root, *arguments, processes=2):
    result = launch(folder, root, *arguments, processes=processes)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


@pytest.mark.slow
@needs_ulysses
@pytest.mark.parametrize(
    ("processes", "cases"),
    [
        (2, "quick example"),
        pytest.param(2, "every_family combinations guidance sharding", marks=pytest.mark.full),
        pytest.param(4, "quick every_family combinations guidance", marks=pytest.mark.full),
    ],
)
def test_several_processes_equal_one(tmp_path, pytestconfig, processes, cases):
    worker = ["-m", "tests.support.ulysses_worker", *cases.split()]
    assert torchrun(tmp_path, pytestconfig.rootpath, *worker, processes=processes).count("all compared") == processes
    assert os.listdir(tmp_path) == ["wan.mp4"] * ("example" in cases)


@pytest.mark.full
@needs_ulysses
def test_generate_writes_one_file(tmp_path, pytestconfig):
    command = ["-m", "mindsd_kit", "generate", "--device", "cpu", "--steps", "2", "--frames", "16", "--json"]
    split = ["--ulysses", 2, "--shard-weights"]
    data = json.loads(torchrun(tmp_path, pytestconfig.rootpath, *command, "--output", "two.png", *split))
    assert os.listdir(tmp_path) == ["two.png"]
    assert data["report"]["sparse_calls"] > 0
    assert data["report"]["notes"] == ["covers 2 ranks"]
    subprocess.run([sys.executable, *command, "--output", tmp_path / "one.png"], check=True, capture_output=True)
    one, two = (np.asarray(Image.open(tmp_path / name), dtype=float) for name in ("one.png", "two.png"))
    assert 10 * np.log10(255**2 / (np.mean((one - two) ** 2) + 1e-9)) > 40


@pytest.mark.full
@needs_ulysses
def test_a_killed_rank_ends_the_job_and_resume_loses_nothing(tmp_path, pytestconfig):
    (tmp_path / "jobs.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "fault.json").write_text('{"pass": 2, "rank": 1, "kill": true}')
    command = ["-m", "mindsd_kit", "generate", "--prompts", "jobs.txt", "--output", "out", "--device", "cpu"]
    command += ["--pipeline", "tests.support.failing_demo:build", "--steps", 1, "--frames", 3, "--ulysses", 2]

    def records():
        return [json.loads(line) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]

    assert launch(tmp_path, pytestconfig.rootpath, *command).returncode == 1
    [first] = records()  # The row that was under way is not marked as failed.
    assert (first["prompt"], first["status"]) == ("red", "done")
    (tmp_path / "fault.json").unlink()
    assert json.loads(torchrun(tmp_path, pytestconfig.rootpath, *command, "--resume", "--json"))["generated"] == 2
    assert records()[0] == first
    assert [(each["prompt"], each["status"]) for each in records()[1:]] == [("green", "done"), ("blue", "done")]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("wan", {"ulysses": 3}, "does not divide the model's 2 heads"),
        ("kandinsky", {"ulysses": 3}, "does not divide the model's 2 heads"),
        ("wan", {"ulysses": 2}, "torchrun --nproc-per-node 2"),
        ("wan", {"guidance_parallel": True}, "torchrun --nproc-per-node 2"),
        ("wan", {"ulysses": 2, "guidance_parallel": True}, "ulysses: 2 with guidance_parallel needs 4 processes"),
        ("pixart", {"ulysses": 2}, "cannot be split"),
        ("kandinsky", {"ulysses": 2, "cache": {"threshold": 0.1}}, "use method: replay"),
        ("wan", {"shard_weights": True}, "shard_weights needs 2 or more processes"),
    ],
)
def test_refused_before_anything_changes(name, keys, message):
    job, _ = families.build(name)
    with pytest.raises(MindsdError, match=message):
        patch(job.pipe, **keys)
    assert not job.model._forward_pre_hooks


def test_what_cannot_be_sharded_is_refused_before_any_weight_moves(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    pipe = pipelines.complete_wan()
    with pytest.raises(MindsdError, match=r"decides for each branch alone; use method: replay"):
        patch(pipe, shard_weights=True, guidance_parallel=True, cache={"method": "first_block"})
    quantized = pipelines.complete_wan()
    quantize(quantized, "int8")
    monkeypatch.setattr("mindsd_kit.patching.features.sharded_weights.OLDEST_TORCH_FOR_INT8", "99.0")
    with pytest.raises(MindsdError, match=r"8-bit weights of transformer need torch 99\.0"):
        patch(quantized, shard_weights=True)
    diffusers.hooks.apply_group_offloading(pipe.text_encoder, torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(MindsdError, match="text_encoder is offloaded"):
        patch(pipe, shard_weights=True)
    pipe.text_encoder = None
    accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    with pytest.raises(MindsdError, match="transformer is offloaded"):
        patch(pipe, shard_weights=True)
