import json
import os
from dataclasses import replace
from pathlib import Path

import diffusers
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from PIL import Image

from mindsd_kit import __version__, patch
from mindsd_kit.generation.io import encoding
from mindsd_kit.loading.load import load
from mindsd_kit.loading.resolve import resolve
from mindsd_kit.loading.spec import ModelSpec
from tests.support import pipelines
from tests.support.disk import full_disk

SMALL_DEMO = ("generate", "--steps", 2, "--frames", 5, "--height", 16, "--width", 16)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    pipelines.complete_wan().save_pretrained(folder / "wan")
    pipelines.complete_wan(image_to_video=True).save_pretrained(folder / "wan-i2v")
    pipelines.complete_flux().save_pretrained(folder / "flux")
    pipelines.complete_flux(diffusers.FluxImg2ImgPipeline).save_pretrained(folder / "flux-edit")
    (folder / "short.yaml").write_text("min_tokens: 0\n")
    return folder


def frame_count(path):
    with imageio.get_reader(path) as reader:
        return reader.count_frames() if str(path).endswith("mp4") else Image.open(path).n_frames


@pytest.mark.parametrize("name", ["clip.mp4", "clip.GIF", "clip.png", "-a [red]b %03d 猫:.mp4"])
def test_demo_writes_each_format(mindsd, name):
    result = mindsd(*SMALL_DEMO, f"--output={name}")
    assert result.code == 0
    assert os.listdir() == [name]
    assert name in result.out
    assert "back end" in result.out
    assert "2/2" in result.err
    assert frame_count(Path(name).rename("plain" + Path(name).suffix.lower())) == 5


def test_json_seeds_and_default_names(mindsd):
    runs = [json.loads(mindsd(*SMALL_DEMO, "--json", "--seed", seed).out) for seed in (1, 1, 2)]
    assert [run["output"] for run in runs] == ["mindsd-1.mp4", "mindsd-2.mp4", "mindsd-3.mp4"]
    first, same, other = (Path(run["output"]).read_bytes() for run in runs)
    assert first == same != other


def test_flux_from_a_folder_equals_the_same_job_in_python(mindsd, models):
    size = ("--height", 48, "--width", 64, "--steps", 2, "--seed", 5)
    result = mindsd("generate", "--model", models / "flux", "--prompt", "a cat", "--config", "rainfusion", *size)
    assert result.code == 0, result.err
    pipe = pipelines.complete_flux()
    handle = patch(pipe, "rainfusion")
    expected = pipe("a cat", height=48, width=64, num_inference_steps=2, generator=torch.Generator().manual_seed(5))
    assert handle.report().sparse_calls == 6
    assert np.array_equal(Image.open("mindsd-1.png"), expected.images[0])


@pytest.mark.parametrize("model", [pytest.param("wan", marks=pytest.mark.full), "wan-i2v", "flux-edit"])
def test_pipelines_from_a_folder_and_input_images(mindsd, models, model):
    video = ("--frames", 5) if "wan" in model else ()
    common = ("--model", models / model, "--config", models / "short.yaml", "--height", 32, "--width", 48, "--steps", 4)
    for colour in ("red", "blue"):
        Image.new("RGBA", (40, 40), colour).save("in.png")
        image = () if model == "wan" else ("--image", "in.png")
        result = mindsd("generate", *common, *video, *image, "--prompt", "a cat", "--output", f"{colour}.png", "--json")
        assert result.code == 0, result.err
        data = json.loads(result.out)
        assert (data["frames"], data["height"], data["width"]) == (5 if video else 1, 32, 48)
        assert data["report"]["sparse_calls"] > 0
    assert (Path("red.png").read_bytes() == Path("blue.png").read_bytes()) == (model == "wan")


def test_offload_and_dtypes(models):
    resolved = resolve(ModelSpec(model=str(models / "wan"), device="cpu", dtype="bf16"))
    pipe = load(replace(resolved, spec=replace(resolved.spec, offload=True))).pipeline  # The CPU alone is refused it.
    assert (pipe.transformer.blocks[0].attn1.to_q.weight.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert hasattr(pipe.transformer, "_hf_hook")
    handle = patch(pipe, {"min_tokens": 0})
    pipe("a cat", height=32, width=32, num_frames=5, num_inference_steps=1)
    assert handle.report().sparse_calls == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "balancd"], "did you mean 'balanced'"),
        (["--output", "clip.avi"], ".mp4, .gif, .png"),
        (["--output", "missing/clip.mp4"], "no folder"),
        (["--output", "x" * 300 + ".mp4"], "too long"),
        (["--output", "\x1b[2J.avi"], r"\x1b[2J.avi"),
        (["--image", "missing.png"], "--image missing.png"),
        (["--prompt", "a [bold]cat"], "colours: red, green"),
        (["--steps", "0"], "--steps"),
        (["--device", "tpu"], "--device 'tpu'"),
        (["--dtype", "float8"], "--dtype 'float8'"),
        (["--quantize", "int4"], "--quantize 'int4'"),
        (["--quantize", "int8", "--transformer", "a.gguf"], "quantised already"),
        (["--transformer", "a.gguf"], "needs a --model"),
        (["--device", "cpu", "--offload"], "--offload"),
        (["--model", "./missing"], "not a folder"),
        (["--model", "."], "model_index.json"),
        (["--model", "{}/flux", "--ulysses", "3"], "does not divide"),
        (["--ulysses", "2"], "torchrun"),
        (["--guidance-parallel"], "torchrun --nproc-per-node 2"),
        (["--model", "{}/flux", "--guidance-parallel"], "torchrun --nproc-per-node 2"),
        (["--model", "{}/flux"], "needs --prompt"),
        (["--model", "{}/wan-i2v", "--prompt", "a"], "needs --image"),
        (["--model", "{}/flux", "--prompt", "a", "--frames", "5"], "--frames is not taken by FluxPipeline"),
    ],
)
def test_mistakes_are_refused_before_weights_load(mindsd, models, monkeypatch, arguments, message):
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    result = mindsd("generate", *(argument.format(models) for argument in arguments))
    assert (result.code, result.out, os.listdir()) == (2, "", [])
    assert message in result.err


def test_vae_tiling(mindsd, models, monkeypatch):
    tiled = []
    monkeypatch.setattr(diffusers.AutoencoderKL, "enable_tiling", lambda self: tiled.append(self))
    size = ("--height", 16, "--width", 16, "--steps", 1)
    assert mindsd("generate", "--model", models / "flux", "--prompt", "a", *size, "--vae-tiling").code == 0
    assert len(tiled) == 1
    assert "no VAE" in mindsd(*SMALL_DEMO, "--vae-tiling").err


def test_a_size_that_the_pipeline_refuses(mindsd, models):
    result = mindsd("generate", "--model", models / "wan", "--prompt", "a", "--height", 30)
    assert result.code == 2
    assert "divisible by 16" in result.err


def test_an_existing_file_survives_unless_replaced_whole(mindsd):
    Path("clip.mp4").write_text("precious")
    assert "--overwrite" in mindsd(*SMALL_DEMO, "--output", "clip.mp4").err

    with full_disk(1000):
        assert mindsd(*SMALL_DEMO, "--output", "clip.mp4", "--overwrite").code == 2
    assert (os.listdir(), Path("clip.mp4").read_text()) == (["clip.mp4"], "precious")
    assert mindsd(*SMALL_DEMO, "--output", "clip.mp4", "--overwrite").code == 0
    assert frame_count("clip.mp4") == 5


def test_a_file_that_appears_during_the_run_is_kept(mindsd, monkeypatch):
    encode = encoding.encode
    monkeypatch.setattr(
        encoding, "encode", lambda *given: (encode(*given), Path("clip.gif").write_text("another run's"))
    )
    result = mindsd(*SMALL_DEMO, "--output", "clip.gif")
    assert (result.code, os.listdir(), Path("clip.gif").read_text()) == (2, ["clip.gif"], "another run's")


def test_odd_sizes_are_not_resized(tmp_path):
    encoding.encode(encoding.Clip(np.full((3, 21, 35, 3), 0.5)), tmp_path / "odd.mp4", ".mp4")
    assert np.shape(imageio.mimread(tmp_path / "odd.mp4")) == (3, 21, 35, 3)


def test_a_repeated_seed_makes_a_batch(mindsd):
    small = (*SMALL_DEMO, "--frames", 1)
    assert json.loads(mindsd(*small, "--seed", 4, "--seed", 9, "--json").out)["output"] == "mindsd-1"
    records = [json.loads(line) for line in Path("mindsd-1/results.jsonl").read_text().splitlines()]
    assert [record["seed"] for record in records] == [4, 9]
    assert mindsd(*small, "--seed", 9, "--output", "alone.png").code == 0
    assert Path("mindsd-1", records[1]["output"]).read_bytes() == Path("alone.png").read_bytes()
    more = mindsd(*small, "--seed", 9, "--seed", 5, "--output", "mindsd-1", "--resume", "--json")
    assert [json.loads(more.out)[key] for key in ("generated", "skipped")] == [1, 1]

    Path("rows.csv").write_text("prompt,seed,name\nred,,a.jpg\nblue,7,b\n")
    assert mindsd(*small, "--prompts", "rows.csv", "--seed", 1, "--seed", 2, "--output", "out").code == 0
    assert sorted(os.listdir("out")) == ["a-seed1.jpg", "a-seed2.jpg", "b.png", "results.jsonl"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate --steps 2 --steps=3", "--steps is given 2 times"),
        ("generate --config turbo --config fast", "--config is given 2 times"),
        ("generate --vae-tiling --no-vae-tiling", "--vae-tiling/--no-vae-tiling is given 2 times"),
        ("generate --seed 1 --seed 1", "--seed 1 is given twice"),
        ("generate --seed 1 --seed 2 --output a.mp4", "name a folder"),
        ("compare --seed 1 --seed 2", "compare shows one result"),
        ("tune --psnr 30 --psnr 35", "--psnr is given 2 times"),
        ("bench --tokens 256 --tokens 512", "--tokens is given 2 times"),
        ("verify --json --json", "--json is given 2 times"),
    ],
)
def test_a_flag_that_is_given_twice_is_never_dropped(mindsd, command, message):
    result = mindsd(*command.split(), verbatim=True)
    assert (result.code, result.out, os.listdir()) == (2, "", [])
    assert message in result.err


def test_version(mindsd):
    assert mindsd("--version")[:2] == (0, f"mindsd {__version__}\n")


def test_a_file_holds_every_flag_that_changed_it_and_no_folder(mindsd, models):
    Image.new("RGB", (16, 16)).save(image := Path("in.png").absolute())
    weights = next((models / "wan-i2v/transformer").glob("*.safetensors"))
    result = mindsd(
        *("generate", "--model", models / "wan-i2v", "--transformer", weights, "--scheduler", "euler"),
        *("--flow-shift", 5, "--vae-tiling", "--image", image, "--arg", f"last_image={image}", "--frames", 5),
        *("--arg", 'attention_kwargs={"scale": 0.5}', "--steps", 1, "--height", 16, "--width", 16, "--output", "a.png"),
    )
    assert result.code == 0, result.err
    comment = Image.open("a.png").info["Comment"]
    stored = json.loads(comment)
    expected = {
        "transformer": [f"transformer={weights.name}"],
        "scheduler": "FlowMatchEulerDiscreteScheduler",
        "flow_shift": 5,
        "vae_tiling": True,
        "last_image": "in.png",
        "attention_kwargs": {"scale": 0.5},
    }
    assert {key: stored["settings"][key] for key in expected} == expected
    assert (stored["image"], stored["dtype"], "/" in comment) == ("in.png", "float32", False)
