"""Pipelines of no known family: without a prompt, with a UNet, and one real checkpoint."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from mindsd_kit.evaluate import fidelity
from mindsd_kit.loading.identity import checkpoint_digest
from mindsd_kit.loading.resolve import resolve
from mindsd_kit.loading.spec import ModelSpec
from tests.support import pipelines
from tests.support.families.image import _unet

CIFAR = "google/ddpm-cifar10-32"


@pytest.fixture(scope="module")
def ddpm(tmp_path_factory):
    """In the layout of the oldest checkpoints, which have no folder for each component."""
    folder, pipe = tmp_path_factory.mktemp("ddpm"), pipelines.ddpm().pipe
    pipe.scheduler = diffusers.DDPMScheduler()
    for save in (pipe.save_config, pipe.unet.save_pretrained, pipe.scheduler.save_pretrained):
        save(folder)
    return folder


def stock(pipe, seed=0, **call):
    return np.asarray(pipe(**call, generator=torch.Generator().manual_seed(seed)).images[0])


def test_a_unet_without_a_prompt_and_with_another_scheduler(mindsd, ddpm):
    result = mindsd("generate", "--model", ddpm, "--scheduler", "ddim", "--steps", 3, "--seed", 2)
    assert result.code == 0, result.err
    assert np.array_equal(Image.open("mindsd-1.png"), stock(pipelines.ddpm().pipe, 2, num_inference_steps=3))
    assert "--prompt is not taken by DDPMPipeline" in mindsd("generate", "--model", ddpm, "--prompt", "a").err


def test_new_weights_in_the_top_folder_are_told_from_the_old(ddpm, tmp_path):
    shutil.copytree(ddpm, tmp_path, dirs_exist_ok=True)
    resolved, unet = resolve(ModelSpec(str(tmp_path))), pipelines.ddpm().pipe.unet
    before = checkpoint_digest(resolved)
    unet.conv_in.weight.data += 1
    unet.save_pretrained(tmp_path)
    assert checkpoint_digest(resolved) != before


def test_quantize_is_refused_before_the_weights_load(mindsd, ddpm):
    result = mindsd("generate", "--model", ddpm, "--quantize", "int8")
    assert ("of no known family; leave it out" in result.err, "Loading" in result.err) == (True, False)


def test_rows_need_no_prompt_where_the_pipeline_takes_none(mindsd, ddpm):
    Path("rows.jsonl").write_text('{"seed": 1}\n{"seed": 2}\n')
    result = mindsd("generate", "--model", ddpm, "--steps", 1, "--prompts", "rows.jsonl", "--output", "out", "--json")
    assert json.loads(result.out)["generated"] == 2


def test_a_pipeline_that_would_replace_the_scheduler_refuses_it(mindsd):
    diffusers.DDIMPipeline(**pipelines.ddpm().pipe.components).save_pretrained("ddim")
    result = mindsd("generate", "--model", "ddim", "--scheduler", "DDIMParallelScheduler")
    assert "always uses DDIMScheduler" in result.err


def test_a_grey_model(mindsd):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (4,)}
    unet = diffusers.UNet2DModel(8, 1, 1, **blocks, norm_num_groups=2, attention_head_dim=4).eval()
    (pipe := diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())).save_pretrained("grey")
    assert mindsd("generate", "--model", "grey", "--steps", 1).code == 0
    assert np.array_equal(Image.open("mindsd-1.png").convert("L"), stock(pipe, num_inference_steps=1))


def test_stable_diffusion_with_euler(mindsd):
    flux = pipelines.complete_flux()
    parts = {"vae": flux.vae, "text_encoder": flux.text_encoder, "tokenizer": flux.tokenizer, "unet": _unet().eval()}
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipe = diffusers.StableDiffusionPipeline(**parts, **absent, scheduler=diffusers.PNDMScheduler(steps_offset=1))
    pipe.save_pretrained("sd")
    command = ("generate", "--model", "sd", "--prompt", "a cat", "--steps", 2, "--height", 8, "--scheduler", "euler")
    result = mindsd(*command, "--width", 8)
    assert result.code == 0, result.err
    pipe = diffusers.StableDiffusionPipeline.from_pretrained("sd")
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    expected = stock(pipe, prompt="a cat", num_inference_steps=2, height=8, width=8)
    assert np.array_equal(Image.open("mindsd-1.png"), expected)
    refused = mindsd(*command, "--width", 9)
    assert ("divisible by 8" in refused.err, "Loading" in refused.err) == (True, False)


@pytest.mark.full
def test_compare_and_tune_measure_the_cache(mindsd, ddpm):
    model = ("--model", ddpm, "--scheduler", "ddim", "--steps", 20, "--json")
    result = mindsd("compare", *model)
    assert result.code == 0, result.err
    data = json.loads(result.out)
    assert (data["name"], data["report"]["passes_asked"]) == ("turbo", 20)
    assert data["report"]["passes_run"] < 20
    Path("cached.yaml").write_text("extends: dense\ncache: {budget: 50%}")
    for start in ("balanced", "cached.yaml"):
        result = mindsd("tune", *model, "--psnr", 1, "--budget", 8, "--config", start, "--output", f"of-{start}.yaml")
        assert result.code in (0, 1), result.err  # Whether so small a model gains depends on the clock.
        points = [trial["point"] for trial in json.loads(result.out)["trials"]]
        assert {(bool(point["cache_budget"]), point["sparsity"]) for point in points} == {(True, 0)}


@pytest.mark.full
def test_the_real_checkpoint(mindsd, pytestconfig):
    """It downloads 143 MB. The hub's client reads its offline switch on import, so this takes a new process."""
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    command = f"generate --model {CIFAR} --scheduler ddim --steps 50 --config turbo --output cifar.png --json"
    run = subprocess.run(
        [sys.executable, "-m", "mindsd_kit", *command.split()],
        env={**online, "PYTHONPATH": str(pytestconfig.rootpath)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stderr[-4000:]
    report = json.loads(run.stdout)["report"]
    assert (report["passes_run"], report["passes_asked"]) == (25, 50)  # turbo's budget is half

    pipe = diffusers.DDPMPipeline.from_pretrained(CIFAR)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    uncached = stock(pipe, num_inference_steps=50)
    assert fidelity.psnr(np.asarray(Image.open("cifar.png")) / 255, uncached / 255) > 38
