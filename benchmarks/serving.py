"""What `mindsd serve` adds to a request, and how it holds up under load. benchmarks/serving.md has the figures."""

import base64
import contextlib
import io
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import openai
import psutil
from PIL import Image

import mindsd_kit
from mindsd_kit.generation.io.media import read_video

TINY = ("--steps", "2", "--frames", "2", "--height", "16", "--width", "16", "--device", "cpu")
COLOURS = ("red", "green", "blue", "yellow", "white", "purple")
_PATIENCE = 400  # seconds


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    client: Any

    def processes(self) -> list[psutil.Process]:
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def ranks(self) -> list[psutil.Process]:
        return [process for process in self.processes() if " ".join(process.cmdline()).startswith("ray::Rank")]

    def megabytes(self) -> float:
        return sum(process.memory_full_info().uss for process in self.processes() if process.status() != "zombie") / 1e6


@contextlib.contextmanager
def serving(folder: Path, *flags: str, **environment: str) -> Iterator[Server]:
    """`mindsd serve` on a free port of 127.0.0.1. It is stopped with Ctrl-C."""
    log, root = folder / "server.log", str(Path(__file__).parents[1])
    inherited = {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "MINDSD_API_KEY")}
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "mindsd_kit", "serve", "--port", "0", *flags],
            cwd=folder,
            env=inherited | {"PYTHONPATH": root} | environment,
            stdout=file,
            stderr=file,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
        )
    try:
        deadline = time.monotonic() + _PATIENCE
        while not (url := re.search(r"Serving at (\S+/v1)", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.2)
        with client_of(url[1]) as client:
            yield Server(process, client)
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(_PATIENCE)


def client_of(url: str, key: str = "none") -> Any:
    direct = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=_PATIENCE, http_client=direct)


def wait_for(client: Any, video_id: str, *statuses: str, progress: int = 0) -> Any:
    deadline = time.monotonic() + _PATIENCE
    while (video := client.videos.retrieve(video_id)).status not in statuses or video.progress < progress:
        if video.status in ("completed", "failed") or time.monotonic() > deadline:
            raise RuntimeError(f"the video did not become {statuses}: {video}")
        time.sleep(0.05)
    return video


def added_milliseconds(client: Any, count: int) -> list[float]:
    """For each image, the client's time less the generation's own."""
    added = []
    for _ in range(count):
        started = time.perf_counter()
        [image] = client.images.generate(prompt="red").data
        added.append(1000 * (time.perf_counter() - started - image.seconds))
    return added


def wrong_answers(client: Any, seeds: range) -> list[int]:
    """Eight clients ask for images and videos in turn. Each file says which prompt and seed it was made from."""

    def is_right(seed: int) -> bool:
        prompt = COLOURS[seed // 2 % len(COLOURS)]
        if seed % 2:
            [image] = client.images.generate(prompt=prompt, extra_body={"seed": seed}).data
            comment = Image.open(io.BytesIO(base64.b64decode(image.b64_json))).info["Comment"]
        else:
            video = wait_for(client, client.videos.create(prompt=prompt, extra_body={"seed": seed}).id, "completed")
            with av.open(io.BytesIO(client.videos.download_content(video.id).content)) as container:
                comment = container.metadata["comment"]
        return [json.loads(comment)[key] for key in ("prompt", "seed")] == [prompt, seed]

    with ThreadPoolExecutor(8) as clients:
        return [seed for seed, right in zip(seeds, clients.map(is_right, seeds), strict=True) if not right]


class Recovery(NamedTuple):
    difference: int  # the largest between a served pixel and that of one process, out of 255
    seconds: float  # from the kill until the interrupted video is completed
    is_same_afterwards: bool
    old_ranks_left: int


def recovery(folder: Path) -> Recovery:
    """Two ranks make a video. One job is cancelled, and then a rank is killed in mid-job, while another job waits."""

    def pixels_of(video: Any) -> np.ndarray:
        client.videos.download_content(wait_for(client, video.id, "completed").id).write_to_file(folder / "a.png")
        return np.array(read_video(folder / "a.png", "the result", 9).frames, dtype=int)

    short = {"prompt": "blue", "extra_body": {"seed": 5, "name": "lossless.png"}}
    long = {"prompt": "red", "extra_body": {"steps": 60}}
    with serving(folder, *TINY, "--ulysses", "2") as server:
        client, ranks = server.client, server.ranks()
        served = pixels_of(client.videos.create(**short))
        client.videos.delete(wait_for(client, client.videos.create(**long).id, "in_progress", progress=1).id)
        interrupted, waiting = client.videos.create(**long), client.videos.create(**short)
        wait_for(client, interrupted.id, "in_progress", progress=1)
        ranks[1].kill()
        killed = time.perf_counter()
        wait_for(client, interrupted.id, "completed")
        seconds, is_same = time.perf_counter() - killed, np.array_equal(pixels_of(waiting), served)
        left = sum(rank.is_running() for rank in ranks)
    with mindsd_kit.Session(device="cpu") as session:
        alone = session.generate("blue", seed=5, steps=2, frames=2, height=16, width=16).frames
    return Recovery(int(np.abs(served - alone).max()), seconds, is_same, left)


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)  # OpenAI has retired its own video service.
    if sys.argv[1:] == ["recovery"]:
        with tempfile.TemporaryDirectory() as folder:
            print(recovery(Path(folder)))
        return
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), *TINY) as server:
        added = added_milliseconds(server.client, 40)
        print(f"added to a request: median {statistics.median(added):.0f} ms, most {max(added):.0f} ms")
        print(f"memory of {len(server.processes())} processes: {server.megabytes():.0f} MB")
        for first in range(0, 200, 50):
            wrong = wrong_answers(server.client, range(first, first + 50))
            print(f"after {first + 50} requests from 8 clients: {len(wrong)} wrong, {server.megabytes():.0f} MB")


if __name__ == "__main__":
    main()
