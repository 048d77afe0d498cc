"""`mindsd serve` as a user starts it, on a local Ray. Everything listens on 127.0.0.1."""

import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from benchmarks.serving import TINY, recovery, serving, wait_for, wrong_answers
from mindsd_kit import MindsdError
from mindsd_kit.cli import main
from mindsd_kit.serve import deployments
from tests.support.marks import needs_ulysses

ROOT = Path(__file__).parents[2]


def generated(folder, *flags):
    with pytest.raises(SystemExit, match="0"):
        main(["generate", *TINY, *flags, "--output", str(folder / "alone.mp4"), "--overwrite"])
    return (folder / "alone.mp4").read_bytes()


def served(client, **request):
    video = wait_for(client, client.videos.create(**request).id, "completed")
    return video, client.videos.download_content(video.id).content


def assert_only_loopback(processes):
    sockets = [found for process in processes for found in process.net_connections("inet")]
    addresses = {ipaddress.ip_address(end.ip) for found in sockets for end in (found.laddr, found.raddr) if end}
    assert {str(getattr(address, "ipv4_mapped", None) or address) for address in addresses} - {"::1"} == {"127.0.0.1"}
    assert not [process for process in processes if "dashboard.py" in " ".join(process.cmdline())]


def assert_all_ended(processes):
    assert [process for process in processes if process.is_running() and process.status() != "zombie"] == []


@pytest.mark.slow
def test_it_serves_what_generate_makes_and_ends_whole_in_mid_job(tmp_path):
    with serving(tmp_path, *TINY) as server:
        client, processes = server.client, server.processes()
        _, content = served(client, prompt="blue", extra_body={"seed": 5})
        assert client.get(str(client.base_url.join("/health")), cast_to=object) == {"status": "ok"}
        assert_only_loopback(processes)
        long = {"prompt": "red", "size": "32x32", "extra_body": {"steps": 200, "frames": 8}}
        client.videos.delete(wait_for(client, client.videos.create(**long).id, "in_progress").id)
        running = wait_for(client, client.videos.create(**long).id, "in_progress", progress=1)
    assert_all_ended(processes)
    assert (server.process.returncode, "Traceback" in (tmp_path / "server.log").read_text()) == (0, False)
    assert json.loads((tmp_path / f"mindsd-videos/{running.id}.json").read_text())["status"] == "failed"
    assert content == generated(tmp_path, "--prompt", "blue", "--seed", "5")


@pytest.mark.full
@needs_ulysses
def test_two_ranks_make_the_same_and_outlive_a_kill(tmp_path):
    found = recovery(tmp_path)
    assert found.difference <= 1  # rounding to 8 bits
    assert (found.is_same_afterwards, found.old_ranks_left) == (True, 0)


@pytest.mark.full
def test_two_replicas_under_load(tmp_path):
    with serving(tmp_path, *TINY, "--replicas", "2") as server:
        assert wrong_answers(server.client, range(50)) == []
        before, busy = server.megabytes(), [rank.cpu_times().user for rank in server.ranks()]
        assert wrong_answers(server.client, range(50, 200)) == []
        assert server.megabytes() < 1.05 * before
        assert [rank.cpu_times().user > then + 0.5 for rank, then in zip(server.ranks(), busy, strict=True)] == [
            True
        ] * 2
        assert len(list(server.client.videos.list())) == 100


@pytest.mark.full
def test_a_model_that_cannot_start_gives_one_message(tmp_path):
    with pytest.raises(RuntimeError, match=r"Error: the model did not start: --model ./none is not a folder") as raised:
        serving(tmp_path, "--model", "./none").__enter__()
    assert "Traceback" not in str(raised.value)


@pytest.mark.full
def test_on_a_cluster_as_a_command_and_as_an_application(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MINDSD_API_KEY": "secret"}
    command = [sys.executable, "-m", "tests.support.serve_cluster", str(tmp_path)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-6000:]


@pytest.mark.parametrize(("replicas", "gpus", "expected"), [(1, 8, 2), (3, 8, 6), (8, 8, 8), (8, 3, 2)])
def test_ranks_share_their_nodes_memory(replicas, gpus, expected):
    settings = deployments.settings_of({"ulysses": 2, "replicas": replicas})
    assert deployments.ranks_on_node(settings, {"CPU": 1, "GPU": 1}, {"CPU": 64, "GPU": gpus}) == expected


def test_a_cluster_without_accelerators_needs_a_named_device(monkeypatch):
    monkeypatch.setattr(deployments.ray, "cluster_resources", lambda: {"CPU": 2})
    settings = deployments.settings_of({"model": "a/model"})
    assert deployments.bundle_of(settings, is_local=True) == {"CPU": 1}
    with pytest.raises(MindsdError, match="write cuda, npu or cpu"):
        deployments.bundle_of(settings)


def test_the_example_config_builds():
    [application] = YAML(typ="safe").load(ROOT / "examples/ray_serve.yaml")["applications"]
    assert application["import_path"] == f"{deployments.__name__}:build"
    settings = deployments.settings_of(application["args"])
    assert (settings.ranks, settings.replicas, settings.limits.queue) == (2, 2, 32)
    assert deployments.bundle_of(settings) == {"CPU": 8, "GPU": 1}
    assert deployments.bundle_of(deployments.settings_of({"device": "NPU"})) == {"CPU": 1, "NPU": 1}
    for args, message in [({"replica": 2}, "did you mean 'replicas'"), ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES")]:
        with pytest.raises(MindsdError, match=message):
            deployments.build(args)
