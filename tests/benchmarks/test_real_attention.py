"""The study of real attention, with tiny random models in place of the trained ones."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Dinov2Config, Dinov2Model, VJEPA2Config, VJEPA2Model

from benchmarks import dinov2, real_attention, vjepa2
from mindsd_kit.errors import ArgumentError

pytestmark = pytest.mark.full


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """Grows by one each time that the model is loaded."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "pred_num_hidden_layers": 0}
    model, loads = VJEPA2Model(VJEPA2Config(**sizes)).eval(), []
    monkeypatch.setattr(vjepa2, "load_video_model", lambda: loads.append(1) or model)
    monkeypatch.setattr(vjepa2, "cached_assets_path", lambda *_: tmp_path)
    return loads


def gif(path, frames):
    pictures = [
        Image.fromarray(x) for x in np.random.default_rng(0).integers(256, size=(frames, 20, 30, 3), dtype="u1")
    ]
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=100)
    return path


def test_a_capture_is_kept_for_its_clip_and_made_again_if_damaged(loads, tmp_path):
    def capture(clip):
        return vjepa2.from_clip(clip, torch.device("cpu"), print)[0]

    clip = vjepa2.read_clip(gif(tmp_path / "clip.gif", 9))
    first = capture(clip)
    assert first.q.shape == (1, 2, 1024, 24)
    assert first.layout.spans[0].grid == (4, 16, 16)
    assert torch.equal(capture(clip).k, first.k)
    assert len(loads) == 1
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut short")
    assert torch.equal(capture(clip).k, first.k)
    assert not torch.equal(capture(255 - clip).k, first.k)
    assert len(loads) == 3


def test_a_clip_and_a_photograph_of_ones_own(loads, tmp_path, capsys, monkeypatch):
    model = Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=3, num_attention_heads=2)).eval()
    monkeypatch.setattr(dinov2, "load_vision_model", lambda: model)
    monkeypatch.setattr(dinov2, "PHOTO_SIDE", 14 * 20)
    Image.effect_noise((40, 30), 60).save(photo := tmp_path / "photo.png")
    real_attention.main(only=["8bit"], photo=[photo], video=[gif(tmp_path / "clip.gif", 8)], device="cpu")
    printed = capsys.readouterr().out
    sources = re.findall(r"Attention of (.*)\n8 bits alone err by ([\d.]+),", printed)
    assert [name for name, _ in sources] == [
        "DINOv2-small on photographs: 6 heads, 401 tokens",
        "V-JEPA 2 on clip.gif: 2 heads, 1,024 tokens",
    ]
    assert all(float(error) < 0.1 for _, error in sources)


def test_a_short_clip_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="has 3 frames"):
        vjepa2.read_clip(gif(tmp_path / "clip.gif", 3))
