"""V-JEPA 2's attention, with a tiny random model in its place."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import VJEPA2Config, VJEPA2Model

from mindsd_kit.cli import bench_quality
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.quality import video
from mindsd_kit.loading.options import PipelineOptions


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """Grows by one each time that the model is loaded."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "pred_num_hidden_layers": 0}
    model, loads = VJEPA2Model(VJEPA2Config(**sizes)).eval(), []
    monkeypatch.setattr(video, "load_video_model", lambda: loads.append(1) or model)
    monkeypatch.setattr(video, "cached_assets_path", lambda *_: tmp_path)
    return loads


def gif(path, frames):
    pictures = [
        Image.fromarray(x) for x in np.random.default_rng(0).integers(256, size=(frames, 20, 30, 3), dtype="u1")
    ]
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=100)
    return path


def test_a_capture_is_kept_for_its_clip_and_made_again_if_damaged(loads, tmp_path):
    def capture(clip):
        return video.from_clip(clip, torch.device("cpu"), print)[0]

    clip = video.read_clip(gif(tmp_path / "clip.gif", 9))
    first = capture(clip)
    assert first.q.shape == (1, 2, 1024, 24)
    assert first.layout.spans[0].grid == (4, 16, 16)
    assert torch.equal(capture(clip).k, first.k)
    assert len(loads) == 1
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut short")
    assert torch.equal(capture(clip).k, first.k)
    assert not torch.equal(capture(255 - clip).k, first.k)
    assert len(loads) == 3


def test_the_benchmark_measures_a_clip_of_ones_own(loads, tmp_path, capsys):
    options = PipelineOptions(video=gif(tmp_path / "clip.gif", 8), device="cpu")
    bench_quality.bench_quality(options, [], None, None, False, True, ["video", "8bit"])
    (result,) = json.loads(capsys.readouterr().out)["attention"]
    assert (result["source"], result["tokens"]) == ("V-JEPA 2 on clip.gif", 1024)
    assert 0 < result["eight_bits"]["alone"] < 0.1


def test_a_short_clip_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="has 3 frames"):
        video.read_clip(gif(tmp_path / "clip.gif", 3))
