"""The HTTP application and a real worker, with threads in place of Ray."""

import asyncio
import base64
import contextlib
import io
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from safetensors.torch import save_file

from benchmarks.serving import wait_for
from mindsd_kit import MindsdError, Session
from mindsd_kit.cli import main
from mindsd_kit.generation import running
from mindsd_kit.generation.io import encoding, media
from mindsd_kit.generation.request import Request
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.serve.api import create_app
from mindsd_kit.serve.messages import Job, ReplicaLost
from mindsd_kit.serve.settings import Limits, ServerSettings
from mindsd_kit.serve.store import folder_held
from mindsd_kit.serve.worker import Worker
from tests.support import checkpoints, pipelines
from tests.support.disk import full_disk

SMALL = {"steps": 2, "frames": 2, "height": 16, "width": 16}
DEMO = ServerSettings(spec=ModelSpec(device="cpu"), defaults=Request(**SMALL))


class ThreadReplica:
    """`deaths` is how many jobs it will lose. Jobs wait while `is_open` is not set."""

    def __init__(self, worker):
        self.worker, self.deaths, self.is_open = worker, 0, threading.Event()
        self.thread = ThreadPoolExecutor(1)
        self.is_open.set()

    async def model_name(self):
        return self.worker.model_name()

    async def is_healthy(self):
        return self.is_open.is_set()

    async def check(self, job):
        return self.worker.check(job)

    async def run(self, job):
        while not self.is_open.is_set():
            await asyncio.sleep(0.005)
        if self.deaths:
            self.deaths -= 1
            raise ReplicaLost
        outcome = asyncio.wrap_future(self.thread.submit(self.worker.run, job))
        try:
            while not (await asyncio.wait([outcome], timeout=0.01))[0]:
                yield self.worker.progress(job.id)
            yield outcome.result()
        finally:
            self.worker.cancel(job.id)


@pytest.fixture(scope="module")
def demo():
    return Worker(DEMO)


@pytest.fixture
def serving(demo, tmp_path):
    @contextlib.contextmanager
    def serving(key=None, worker=demo, settings=DEMO, **limits):
        replica = ThreadReplica(worker)
        settings = settings.model_copy(update={"output": tmp_path / "videos", "limits": Limits(**limits)})
        with TestClient(create_app(settings, replica, key), "http://127.0.0.1") as http, replica.thread:
            client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key=key or "-", max_retries=0, http_client=http)
            client.http, client.replica = http, replica
            yield client

    return serving


def picture(colour, size=(16, 16)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_results_equal_those_of_a_session(serving, tmp_path):
    with Session(device="cpu") as session, serving() as client:
        made = session.generate(
            "blue", **SMALL | {"seed": 5, "width": 24, "frames": 4}, fps=8, output=tmp_path / "a.mp4"
        )
        stills = [session.generate("red", **SMALL | {"frames": 1}, seed=seed).frames[0] for seed in (7, 8)]
        extra = {"seed": 5, "fps": 8, "num_inference_steps": 2, "name": 'a "cat"'}
        video = client.videos.create(prompt="blue", model="demo", size="24x16", seconds="0.5", extra_body=extra)
        assert (video.status, video.size, video.seconds) == ("queued", "24x16", "0.5")
        video, content = wait_for(client, video.id, "completed"), client.videos.download_content(video.id)
        assert content.content == (tmp_path / "a.mp4").read_bytes()
        assert content.response.headers["content-disposition"].endswith("a%20%22cat%22.mp4")
        assert (video.progress, video.seconds, video.report["config"]) == (100, "0.5", made.report.to_dict()["config"])

        images = client.images.generate(prompt="red", n=2, size="auto", extra_body={"seed": 7}).data
        assert np.array_equal([Image.open(io.BytesIO(base64.b64decode(x.b64_json))) for x in images], stills)
        assert [(image.seed, "dense_calls" in image.report) for image in images] == [(7, True), (8, True)]
        assert [model.id for model in client.models.list()] == ["demo"]
        assert client.http.get("/health").json() == {"status": "ok"}


def test_the_sample_in_the_docs(serving, tmp_path, monkeypatch):
    [sample] = re.findall(r"```py\n(.*?)```", (Path(__file__).parents[2] / "docs/serving.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    with serving() as client:
        monkeypatch.setattr(openai, "OpenAI", lambda **_: client)
        exec(sample, {})
    assert len(media.read_video(tmp_path / "circle.mp4", "", 9).frames) == 2


def test_bad_requests_are_refused_at_once(serving):
    with serving(body_bytes=20_000, frame_pixels=10**6) as client:
        client.replica.is_open.clear()
        for fields, message in [
            ({"promt": "red"}, "did you mean 'prompt'"),
            ({"prompt": "a zebra"}, "colours: red"),
            ({"prompt": "\ud83d", "\ud83d": 1}, "unknown key"),
            ({"guidance": 2}, "guidance '2.0' is not taken"),
            ({"steps": 201}, "limit steps=200"),
            ({"size": "2000x2000"}, "limit frame_pixels=1000000"),
            ({"size": "1000x1000", "frames": 257}, "limit pixels=256000000"),
            ({"size": "1000x1000", "seconds": 60}, "limit pixels=256000000"),
            ({"seconds": 1, "frames": 3}, "keep one"),
            ({"seed": -1}, "seed: -1"),
            ({"model": "a/other"}, "write 'demo'"),
            ({"image": "cat.png"}, "not an upload"),
            ({"input_reference": {"image_url": "cat.png"}}, "not an upload"),
            ({"lora": "ink.safetensors"}, "not started with"),
            ({"lora": [1]}, "is not valid"),
            ({"name": "../up"}, "without a folder"),
            ({"name": "a.jpg"}, "holds one"),
            *(({key: "x"}, "unknown key") for key in ("pipeline", "arg", "arguments", "file", "output", "config")),
        ]:
            answer = client.http.post("/v1/videos", content=json.dumps({"prompt": "red"} | fields))
            assert (answer.status_code, message in answer.json()["error"]["message"]) == (400, True), answer.text
        for body, status, message in [
            ({"content": "[" * 10_000}, 400, "no JSON object"),
            ({"content": " " * 20_001}, 413, "body_bytes=20000"),
            ({"content": iter([b" " * 20_001])}, 413, "body_bytes=20000"),
            ({"content": "x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, ""),
            ({"files": {"video": b"ffconcat version 1.0\nfile a.mp4"}}, 400, "cannot be read"),
            ({"files": {"image": picture("red", (1001, 1000))}}, 400, "frame_pixels"),
            ({"files": {"prompt": b"red"}}, 400, "takes no upload"),
        ]:
            answer = client.http.post("/v1/videos", **body)
            assert (answer.status_code, message in answer.json()["error"]["message"]) == (status, True), answer.text
        with pytest.raises(openai.BadRequestError, match="b64_json"):
            client.images.generate(prompt="red", response_format="url")
        with pytest.raises(openai.BadRequestError, match="limit: "):
            client.videos.list(limit=0)
        assert client.videos.list().data == []


def test_an_uploaded_video_is_held_to_the_limits_before_it_is_decoded(serving, tmp_path):
    encoding.encode(encoding.Clip(np.zeros((9, 32, 32, 3))), tmp_path / "a.mp4", ".mp4")
    for limit in ({"frame_pixels": 1000}, {"pixels": 9000}):
        with serving(**limit) as client, pytest.raises(openai.BadRequestError, match=f"of video .* limit {min(limit)}"):
            client.videos.create(prompt="red", input_reference=(tmp_path / "a.mp4").read_bytes())


def test_a_second_server_cannot_have_the_folder(tmp_path):
    with folder_held(tmp_path), pytest.raises(MindsdError, match="in use"), folder_held(tmp_path):
        pass


def test_who_may_ask(serving):
    with serving("secret") as client:
        assert client.videos.list().data == []
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").videos.create(prompt="red")
        assert [client.http.get(path).status_code for path in ("/v1/videos", "/health")] == [401, 200]
    with serving() as client:
        pages = [
            {"origin": "http://localhost:3000"},
            {"origin": "https://a.test"},
            {"origin": "null"},
            {"host": "a.test"},
        ]
        assert [client.http.get("/v1/videos", headers=page).status_code for page in pages] == [200, 403, 403, 403]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--host studio.invalid", "MINDSD_API_KEY"), ("--limit que=3", "'queue'"), ("--limit queue=0", "greater than 0")],
)
def test_the_command_refuses_before_it_binds(monkeypatch, capsys, flags, message):
    monkeypatch.delenv("MINDSD_API_KEY", raising=False)
    monkeypatch.setattr("mindsd_kit.cli.serve._bound", lambda *_: pytest.fail("bound a port"))
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *flags.split()])
    assert message in capsys.readouterr().err


def test_the_queue_the_list_and_a_restart(serving, tmp_path):
    with serving(queue=2) as client:
        finished = wait_for(client, client.videos.create(prompt="red").id, "completed")
        content = client.videos.download_content(finished.id).content
        client.replica.is_open.clear()
        deleted, waiting = (client.videos.create(prompt=prompt).id for prompt in ("green", "blue"))
        with pytest.raises(openai.RateLimitError, match="queue=2"):
            client.images.generate(prompt="red")
        with pytest.raises(openai.BadRequestError, match="status is queued"):
            client.videos.download_content(waiting)
        assert client.videos.delete(deleted).deleted
        last = client.videos.create(prompt="white").id
        assert [video.id for video in client.videos.list(limit=2)] == [last, waiting, finished.id]
    record = tmp_path / f"videos/{last}.json"  # as `kill -9` leaves it
    record.write_text(record.read_text().replace('"failed"', '"queued"'))
    with serving(stored_bytes=100) as client:
        first, *others = client.videos.list(order="asc")
        assert (first, client.videos.download_content(first.id).content) == (finished, content)
        assert [(video.status, video.error.code) for video in others] == [("failed", "server_stopped")] * 2
        with pytest.raises(openai.RateLimitError, match="stored_bytes=100"):
            client.videos.create(prompt="red")


def test_a_video_expires_and_other_files_stay(serving, tmp_path, monkeypatch):
    monkeypatch.setattr("mindsd_kit.serve.api._SWEEP_SECONDS", 0.01)
    with serving() as client:
        (tmp_path / "videos/mine.json").write_text("{}")
        video = wait_for(client, client.videos.create(prompt="red").id, "completed")
        assert video.expires_at == video.completed_at + 24 * 3600
        monkeypatch.setattr(time, "time", lambda: video.expires_at)
        with pytest.raises(openai.NotFoundError, match="kept for 24 hours"):
            [client.videos.retrieve(video.id) and time.sleep(0.01) for _ in range(1000)]
    assert [file.name for file in (tmp_path / "videos").iterdir()] == ["mine.json"]


def test_delete_cancels_at_the_next_step(serving, demo, tmp_path):
    with serving() as client:
        video = wait_for(
            client, client.videos.create(prompt="red", extra_body={"steps": 200}).id, "in_progress", progress=1
        )
        client.videos.delete(video.id)
        client.replica.thread.submit(print).result()
        assert 0 < demo.progress(video.id.removeprefix("video_")) < 1
        assert len(client.images.generate(prompt="red").data) == 1
    assert list((tmp_path / "videos").iterdir()) == []


def test_a_failure_stays_with_its_request(serving, monkeypatch):
    def error_of(client):
        return wait_for(client, client.videos.create(prompt="red").id, "completed", "failed").error

    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    with serving() as client:
        with monkeypatch.context() as patcher:
            patcher.setattr("diffusers.FlowMatchEulerDiscreteScheduler.step", run_out)
            assert error_of(client).code == "out_of_memory"
        client.replica.deaths = 3
        assert (error_of(client).code, error_of(client)) == ("replica_lost", None)
        with full_disk(10), pytest.raises(openai.APIStatusError, match="full disk"):
            client.videos.create(prompt="red")
    with serving(outage_minutes=0.001) as client:
        client.replica.is_open.clear()
        assert (error_of(client).code, client.http.get("/health").status_code) == ("no_replica", 503)


@pytest.mark.full
def test_uploads_and_loras_by_name(serving, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, layer = checkpoints.save("Wan 2.1 T2V", tmp_path / "wan"), "transformer.blocks.0.attn1.to_v"
    save_file({f"{layer}.lora_A.weight": torch.randn(2, 48), f"{layer}.lora_B.weight": torch.randn(48, 2)}, "ink.sft")
    encoding.encode(encoding.Clip(np.random.default_rng(0).random((5, 16, 16, 3)), 12), Path("video.mp4"), ".mp4")
    size = SMALL | {"frames": 5}
    settings = ServerSettings(spec=ModelSpec(str(model), lora=["ink.sft"], device="cpu"), defaults=Request(**size))
    with Session(model, device="cpu") as session, serving(worker=Worker(settings), settings=settings) as client:
        for asked, same in [
            ({}, {"lora": "ink.sft"}),
            ({"extra_body": {"lora": ["ink:50%"]}}, {"lora": "ink.sft:0.5"}),
            ({"input_reference": Path("video.mp4").read_bytes()}, {"lora": "ink.sft", "video": "video.mp4"}),
        ]:
            session.generate("a cat", **size, **same, output="a.mp4", overwrite=True)
            video = wait_for(client, client.videos.create(prompt="a cat", **asked).id, "completed")
            assert client.videos.download_content(video.id).content == Path("a.mp4").read_bytes()
        with pytest.raises(openai.BadRequestError, match="the upload cannot be read"):
            client.videos.create(prompt="a cat", input_reference=Path("video.mp4").read_bytes()[:200])
        cut_off = Job(Request(prompt="a cat"), ".mp4", True, {"video": Path("video.mp4").read_bytes()[:200]})
        assert client.replica.worker.check(cut_off).message.startswith("video video.mp4 cannot be read")
        monkeypatch.setattr(Image.Image, "resize", lambda *_: pytest.fail("resized a frame"))
        client.replica.worker._limits = Limits(pixels=10**6)
        job = Job(Request(prompt="a cat", width=2048), ".mp4", True, {"video": Path("video.mp4").read_bytes()})
        assert "limit pixels=1000000" in client.replica.worker.check(job).message


@pytest.mark.full
def test_a_model_that_needs_a_picture_is_warmed_up_and_gets_the_upload(serving, tmp_path, monkeypatch):
    seen, run = [], running.run
    monkeypatch.setattr(running, "run", lambda *given, **more: (seen.append(given[1]), run(*given, **more))[1])
    pipelines.complete_wan(image_to_video=True).save_pretrained(tmp_path / "i2v")
    defaults = Request(**SMALL | {"frames": 1, "steps": 3})
    settings = ServerSettings(spec=ModelSpec(str(tmp_path / "i2v"), device="cpu"), defaults=defaults)
    with serving(worker=Worker(settings), settings=settings) as client:
        client.images.edit(prompt="a cat", image=picture("blue"), model="i2v")
        client.replica.worker._limits = Limits(pixels=16 * 16 * 5)  # less than the model's usual length
        short = Job(
            Request(prompt="a cat", height=16, width=16), ".mp4", True, {"image": picture("blue")}, seconds=0.25
        )
        assert client.replica.worker.check(short)["frames"] == 5
    found = [(call["num_inference_steps"], call["image"].getpixel((0, 0))) for call in seen]
    assert found == [(2, (128, 128, 128)), (3, (0, 0, 255))]
    with pytest.raises(MindsdError, match="divisible by 16"):
        Worker(settings.model_copy(update={"defaults": Request(height=30)}))
