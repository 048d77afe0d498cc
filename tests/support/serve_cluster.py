"""Holds a Ray on loopback, as a cluster's operator would. `mindsd serve` joins it, and then `build` runs on it."""

import socket
import sys
from pathlib import Path

import openai
import pytest
import ray
from ray import serve

from benchmarks.serving import TINY, client_of, serving, wait_for
from mindsd_kit.serve.deployments import build
from mindsd_kit.serve.server import local_ray

folder = Path(sys.argv[1])
with local_ray():
    with serving(folder, *TINY, RAY_ADDRESS=ray.get_runtime_context().gcs_address) as server:
        assert not [process for process in server.processes() if process.name() == "raylet"]
        video = wait_for(server.client, server.client.videos.create(prompt="red").id, "completed")
        content = server.client.videos.download_content(video.id).content
    assert (server.process.returncode, serve.status().applications) == (0, {})

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    size = {"steps": 2, "frames": 2, "height": 16, "width": 16}
    serve.run(build({**size, "device": "cpu", "output": str(folder / "mindsd-videos")}))
    client = client_of(f"http://127.0.0.1:{port}/v1", "secret")
    again = wait_for(client, client.videos.create(prompt="red").id, "completed")
    assert [client.videos.download_content(each.id).content for each in (video, again)] == [content] * 2
    assert len(client.images.generate(prompt="red").data) == 1
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
