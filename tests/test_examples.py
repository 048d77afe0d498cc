"""several_devices.py runs in tests/patching/test_ulysses.py."""

import os

import diffusers
import pytest
import torch
import transformers

from tests.support import examples, families, pipelines


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def attention_calls(variables):
    report = variables["handle"].report()
    return report.sparse_calls + sum(report.dense_calls.values())


def test_wan():
    assert attention_calls(examples.run("wan", pipelines.complete_wan())) == 12
    assert os.listdir() == ["wan.mp4"]


def test_flux():
    assert attention_calls(examples.run("flux", pipelines.complete_flux())) == 6
    assert os.listdir() == ["flux.png"]


def test_hunyuan_video():
    job, _ = families.build("hunyuan_video")
    job.pipe.vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=1
    )
    text = {key: x for key, x in job.arguments.items() if "prompt" in key}
    assert attention_calls(examples.run("hunyuan_video", job.pipe, prompt=None, **text)) >= 3
    assert os.listdir() == ["hunyuan.mp4"]


def test_own_model():
    variables = examples.run("own_model")
    report = variables["attention"].report()
    assert (report.sparse_calls, report.dense_calls) == (12, {"dense_first_steps": 3})
    assert report.error <= 0.1
    assert variables["video"].shape == variables["noise"].shape
    assert variables["video"].isfinite().all()


def test_swin(monkeypatch):
    tiny = transformers.SwinModel(transformers.SwinConfig(embed_dim=24, depths=[2], num_heads=[2]))
    monkeypatch.setattr(transformers.SwinModel, "from_pretrained", lambda name: tiny)
    variables = examples.run("swin")
    assert variables["features"].shape == torch.Size([2, 56 * 56, 24])
    assert variables["handle"].report().notes == ("roll is swapped into 2 layers",)
