import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import diffusers
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import save_file

from mindsd_kit import patch
from mindsd_kit.demo.pipeline import DemoPipeline, load_demo_pipeline
from mindsd_kit.generation.calls import Caller
from mindsd_kit.generation.request import Request
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.recipe import Recipe
from mindsd_kit.loading.spec import ModelSpec
from tests.support import pipelines

CONFIG = {"method": "rainfusion", "sparsity": 0.5, "min_tokens": 0, "dense_first_steps": 0}
SIZE = ("--height", 16, "--width", 32, "--frames", 5)
CALL = {"height": 16, "width": 32, "num_frames": 5}
HERE = "jobs_under_test"


def two_experts():
    parts = pipelines.complete_wan(image_to_video=True).components
    second = pipelines.wan_transformer(in_channels=12)
    return diffusers.WanImageToVideoPipeline(**{**parts, "transformer_2": second}, boundary_ratio=0.9)


def save_lora(path, seed, target="attn1.to_v", width=48):
    """Named as diffusers names them, or as the authors of Wan do."""
    prefix = "diffusion_model" if target.startswith("self_attn") else "transformer"
    generator, shapes = torch.Generator().manual_seed(seed), {"lora_A": (4, width), "lora_B": (width, 4)}
    names = {f"{prefix}.blocks.{i}.{target}.{part}.weight": shapes[part] for i in range(3) for part in shapes}
    save_file({name: torch.randn(shape, generator=generator) for name, shape in names.items()}, path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    two_experts().save_pretrained(folder / "wan22")
    pipelines.complete_wan().save_pretrained(folder / "wan")
    flux = pipelines.complete_flux()
    flux.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    flux.save_pretrained(folder / "flux")
    save_lora(folder / "high.safetensors", 1)
    save_lora(folder / "low.safetensors", 2, "self_attn.v")
    save_lora(folder / "style.safetensors", 3, "attn1.to_out.0")
    save_lora(folder / "wide.safetensors", 4, width=64)
    save_file({"unet.down.lora_A.weight": torch.ones(4, 4)}, folder / "other.safetensors")
    (folder / "page.safetensors").write_text("<html>Sign in</html>")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)).save(folder / "a.png")
    (folder / "config.yaml").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture
def own_pipeline(mindsd, monkeypatch):
    """Hands a pipeline to the command through `--pipeline`."""

    def flags(pipe):
        monkeypatch.setitem(sys.modules, HERE, type(sys)(HERE))
        sys.modules[HERE].build = lambda: pipe
        return "--pipeline", f"{HERE}:build"

    return flags


def pixels(path):
    return np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(path))])


def in_python(pipe, **call):
    with patch(pipe, CONFIG):
        frames = pipe(**CALL, **call, generator=torch.Generator().manual_seed(0)).frames[0]
    return (frames * 255).round().astype(np.uint8)


@pytest.mark.full
def test_distilled_wan_equals_the_same_job_in_python(mindsd, files):
    def job(high="high", low="low", shift=5.0):
        pipe = diffusers.WanImageToVideoPipeline.from_pretrained(files / "wan22")
        pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, flow_shift=shift)
        for name, second in ((high, False), (low, True)):
            if name:
                pipe.load_lora_weights(files, weight_name=f"{name}.safetensors", load_into_transformer_2=second)
        image = Image.open(files / "a.png")
        return in_python(pipe, image=image, prompt="", num_inference_steps=4, guidance_scale=1.0)

    result = mindsd(
        *("generate", "--model", files / "wan22", "--image", files / "a.png", "--steps", 4),
        *("--lora", files / "high.safetensors", "--lora", f"transformer_2={files}/low.safetensors"),
        *("--guidance", 1, "--flow-shift", 5, *SIZE, "--config", files / "config.yaml", "--output", "out.png"),
    )
    assert result.code == 0, result.err
    assert np.array_equal(pixels("out.png"), job())
    for mistake in ({"high": None}, {"low": None}, {"shift": 3.0}):
        assert not np.array_equal(pixels("out.png"), job(**mistake)), mistake


def test_own_pipeline_with_stacked_loras_a_negative_prompt_and_arguments(mindsd, own_pipeline, files):
    pipe, expected = two_experts(), two_experts()
    pipe.load_lora_weights(files, weight_name="style.safetensors")
    for name in ("style", "high", "low"):
        expected.load_lora_weights(files, weight_name=f"{name}.safetensors", adapter_name=name)
    expected.transformer.set_adapters(["style", "high", "low"])
    result = mindsd(
        *("generate", *own_pipeline(pipe), "--image", files / "a.png", "--prompt", "a cat", "--steps", 3, *SIZE),
        *("--lora", files / "high.safetensors", "--lora", f"transformer={files}/low.safetensors"),
        *("--negative-prompt", "a dog", "--guidance", 4, "--arg", "guidance_scale_2=9", "--arg=max-sequence-length=8"),
        *("--arg", f"last_image={files}/a.png", "--config", files / "config.yaml", "--output", "out.png"),
    )
    assert result.code == 0, result.err
    image = Image.open(files / "a.png")
    call = {"image": image, "last_image": image, "prompt": "a cat", "negative_prompt": "a dog"}
    call |= {"num_inference_steps": 3, "guidance_scale": 4, "guidance_scale_2": 9, "max_sequence_length": 8}
    assert np.array_equal(pixels("out.png"), in_python(expected, **call))


@pytest.mark.parametrize("spec", ["my_models:build", "my_models.py:build"])
def test_a_module_in_the_current_folder(mindsd, monkeypatch, spec):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_models.py").write_text(
        "import torch\nfrom mindsd_kit.demo.pipeline import DemoPipeline, load_demo_pipeline\n"
        "def build(): return load_demo_pipeline(torch.float16)\n"
        "def broken(): return 1 / 0\n"
        "def number(): return 1\n"
    )
    try:
        command = ("generate", "--steps", 1, "--frames", 1, "--height", 8, "--json", "--pipeline")
        assert json.loads(mindsd(*command, spec).out)["dtype"] == "float16"
        assert json.loads(mindsd(*command, spec, "--dtype", "fp32").out)["dtype"] == "float32"
        assert "my_models.py:4: division by zero" in mindsd(*command, "my_models:broken").err
        assert "returned 1" in mindsd(*command, "my_models:number").err
        assert "did you mean 'build'" in mindsd(*command, "my_models:biuld").err
    finally:
        sys.modules.pop("my_models", None)


def test_the_seed_decides_where_a_pipeline_takes_no_generator(mindsd, own_pipeline):
    class Plain(DemoPipeline):
        def __call__(self):
            return super().__call__(height=8, width=8, num_frames=1, num_inference_steps=1, output_type="pil")

    pipe = Plain(**load_demo_pipeline().components)
    for seed in (1, 1, 2):
        assert mindsd("generate", *own_pipeline(pipe), "--seed", seed).code == 0
    first, same, other = (pixels(f"mindsd-{number}.png") for number in (1, 2, 3))
    torch.manual_seed(1)
    assert np.array_equal(first, pipe().frames[0])
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)


def test_fps(mindsd):
    for name in ("clip.mp4", "clip.gif"):
        assert mindsd("generate", "--steps", 1, "--frames", 3, "--height", 8, "--fps", 12.5, "--output", name).code == 0
    with imageio.get_reader("clip.mp4") as reader:
        assert reader.get_meta_data()["fps"] == 12.5
    assert Image.open("clip.gif").info["duration"] == 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--guidance 3", "--guidance is not taken by the demo model"),
        ("--negative-prompt blur", "--negative-prompt is not taken"),
        ("--lora {}/high.safetensors", "takes no LoRA"),
        ("--arg seed=1", "use --seed"),
        ("--guidance nan", "--guidance"),
        ("--flow-shift nan", "--flow-shift"),
        ("--pipeline build", "module:function"),
        ("--pipeline no_such_module:build", "No module named 'no_such_module'"),
        ("--model {}/wan --pipeline a:b", "keep one"),
        ("--model {}/wan --prompt a --lora transformer_2={}/low.safetensors", "has no transformer_2"),
        ("--model {}/wan --prompt a --lora missing.safetensors", "missing.safetensors cannot be read"),
        ("--model {}/wan --prompt a --lora {}/page.safetensors", "give a .safetensors file"),
        ("--model {}/wan --prompt a --arg max_sequence_lenght=8", "did you mean 'max_sequence_length'"),
        ("--model {}/wan --prompt a --arg max_sequence_length=long", "must be of type int"),
        ("--model {}/wan --prompt a --arg max_sequence_length", "key=value"),
        ("--model {}/wan --prompt a --arg max_sequence_length=8 --arg max_sequence_length=9", "twice"),
        ("--model {}/wan --prompt a --arg latents=noise.pt", "--pipeline"),
        ("--model {}/wan --prompt a --steps 2 --arg num_inference_steps=4", "--steps"),
        ("--model {}/wan --prompt a --arg output_type=pt", "sets output_type itself"),
        ("--model {}/wan --prompt a --arg num_videos_per_prompt=2", "one result"),
        ("--model {}/flux --prompt a --guidance 3.5", "has no guidance"),
        ("--model {}/flux --prompt a --fps 24", "makes images"),
        ("--model {}/flux --prompt a --flow-shift 3", "from the image's size"),
        ("--model {}/wan --prompt a --arg guidance_scale_2=3", "WanPipeline refuses this request: `guidance_scale_2`"),
        ("--model {}/flux --prompt a --arg max_sequence_length=513", "cannot be greater than 512"),
        ('--model {}/flux --prompt a --arg sigmas=["one"]', "must hold numbers"),
        ("--model {}/wan --prompt a --lora {}/wide.safetensors", "is [64, 64] in the file, and [48, 48] in the model"),
        ("--model {}/wan --prompt a --lora {}/other.safetensors", "other.safetensors does not fit WanPipeline"),
    ],
)
def test_refused_before_weights_load(mindsd, files, monkeypatch, arguments, message):
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    result = mindsd("generate", *(word.replace("{}", str(files)) for word in arguments.split()))
    assert (result.code, result.out, os.listdir()) == (2, "", [])
    assert message in result.err


def test_a_flux_lora_under_any_file_name(mindsd):
    pipelines.complete_flux().save_pretrained("flux")
    layer = "transformer.transformer_blocks.0.attn.to_v"
    save_file({f"{layer}.lora_A.weight": torch.randn(4, 48), f"{layer}.lora_B.weight": torch.randn(48, 4)}, "v=2.SFT")
    command = ("generate", "--model", "flux", "--prompt", "a", "--height", 16, "--width", 16, "--steps", 1)
    assert mindsd(*command).code == mindsd(*command, "--lora", "v=2.SFT").code == 0
    assert not np.array_equal(pixels("mindsd-1.png"), pixels("mindsd-2.png"))


def test_arguments_follow_each_family(caplog):
    def call(pipeline_class, **settings):
        checkpoint = Checkpoint("any", pipeline_class, {}, {})
        resolved = SimpleNamespace(spec=ModelSpec("any"), checkpoint=checkpoint, recipe=Recipe(), skeleton=None)
        caller, request = Caller(resolved, pipeline_class), Request(prompt="a", **settings)
        caplog.clear()
        caller.check(request)
        return caller.prepare(request)

    qwen = call(diffusers.QwenImagePipeline, guidance=4).arguments
    assert qwen == {"prompt": "a", "true_cfg_scale": 4, "negative_prompt": " "}
    assert call(diffusers.LTXPipeline).fps == 25
    assert call(diffusers.LTXPipeline, fps=30).arguments["frame_rate"] == 30
    extras = ["prompt_2=1984", "sigmas=[1, 0.5]", 'joint_attention_kwargs={"scale": 0.5}']
    flux = call(diffusers.FluxPipeline, arg=extras).arguments
    assert flux == {"prompt": "a", "prompt_2": "1984", "sigmas": [1, 0.5], "joint_attention_kwargs": {"scale": 0.5}}
    assert call(diffusers.CogVideoXPipeline, arg=["use_dynamic_cfg=False"]).arguments["use_dynamic_cfg"] is False

    call(diffusers.FluxPipeline, negative_prompt="b", guidance=4)
    assert "unless --arg true_cfg_scale" in caplog.text
    call(diffusers.WanPipeline, negative_prompt="b", guidance=1)
    assert "unless --guidance" in caplog.text
    call(diffusers.WanPipeline, negative_prompt="b")
    assert not caplog.text


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_latents_that_the_vae_would_hide_are_an_error(mindsd, own_pipeline, value):
    pipe = pipelines.complete_wan()
    pipe.transformer.proj_out.bias.data[0] = value
    pipe.vae.post_quant_conv.register_forward_pre_hook(lambda _, inputs: inputs[0].nan_to_num(0, 1, -1))
    assert np.isfinite(pipe("a", **CALL, num_inference_steps=1).frames).all()
    result = mindsd("generate", *own_pipeline(pipe), "--prompt", "a", "--steps", 1, *SIZE)
    assert (result.code, os.listdir()) == (2, [])
    assert "the latents are not finite" in result.err
    assert "decode" not in vars(pipe.vae)


def test_an_overflow_without_a_vae_is_an_error(mindsd, own_pipeline):
    pipe = load_demo_pipeline()
    pipe.transformer.proj_out.bias.data[:] = -float("inf")
    assert not pipe(num_frames=1, num_inference_steps=1).frames.any()  # a black picture
    result = mindsd("generate", *own_pipeline(pipe), "--steps", 1, "--frames", 1)
    assert (result.code, os.listdir()) == (2, [])
    assert "the latents are not finite" in result.err
