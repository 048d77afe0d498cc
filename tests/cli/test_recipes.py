import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import diffusers
import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image

from mindsd_kit import MindsdError, Session, load_config
from mindsd_kit.generation import framing, running
from mindsd_kit.generation.request import Request
from mindsd_kit.loading import checks, placing, weights
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.recipes import RECIPES, recipe_of
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.models import FAMILIES
from mindsd_kit.patching.versions import has_diffusers
from tests.support import checkpoints, recipe_commands

BY_NAME = {recipe.name: recipe for recipe in RECIPES}
SELF_SUFFICIENT = [recipe.name for recipe in RECIPES if not recipe.needs]  # tests/install runs the others too
QUICK = ("Wan 2.2 TI2V 5B", "CogVideoX 2B")
SMALL = ("--steps", 2, "--height", 32, "--width", 32)
NEWER = {"LTX-2": "0.43", "FLUX.2 klein": "0.37", "Wan Animate": "0.37", "MiniMax-H3": "0.43", "FLUX 3": "0.43"}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Named so that only the index and the configs can tell, but for Kandinsky's kinds."""
    root, made = tmp_path_factory.mktemp("checkpoints"), {}

    def find(name):
        if not has_diffusers(NEWER.get(name, "0.36")):
            pytest.skip(f"needs diffusers {NEWER[name]}")
        if name not in made:
            made[name] = checkpoints.save(name, root / (name if "Kandinsky" in name else str(len(made))))
        return made[name]

    return find


@pytest.fixture
def calls(monkeypatch):
    """The pipeline and the arguments of each generation."""
    seen, run = [], running.run
    monkeypatch.setattr(running, "run", lambda *given: (seen.append(given[:2]), run(*given))[1])
    return seen


def call_of(folder, **settings):
    return Session(folder).prepare(Request(prompt="a cat", **settings))


def test_the_page_has_each_recipe_with_its_settings():
    def cells(recipe):
        numbers = (recipe.frames, recipe.steps, recipe.guidance, recipe.fps)
        return [recipe.name, "×".join(map(str, recipe.size or ())), *("" if x is None else f"{x:g}" for x in numbers)]

    _, *rows = (line.split("|")[1:] for line in re.findall(r"^\| .*", recipe_commands.PAGE, re.M))
    assert [[cell.strip() for cell in row[:6]] for row in rows] == list(map(cells, RECIPES))
    assert all(name in row[6] for row, recipe in zip(rows, RECIPES, strict=True) for name in recipe.needs)
    assert list(recipe_commands.COMMANDS) == list(BY_NAME)
    assert list(checkpoints.BUILDERS) == list(BY_NAME)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in SELF_SUFFICIENT]
)
def test_the_command_of_each_recipe_runs_on_a_folder_like_its_repository(mindsd, folder_of, name):
    recipe_commands.write_inputs(Path())
    result = mindsd(*recipe_commands.on_folder(name, folder_of(name)), "--json")
    assert result.code == 0, result.err
    data = json.loads(result.out)
    assert f"Settings for {name}: width 64, height 64" in result.err
    assert (data["settings"]["recipe"], data["height"], data["width"]) == (name, 64, 64)
    assert sum(data["report"]["dense_calls"].values()) + data["report"]["sparse_calls"] > 0
    if BY_NAME[name].guidance is not None:
        assert data["settings"]["guidance"] == BY_NAME[name].guidance
    if data["frames"] > 1:
        with imageio.get_reader(data["output"]) as video:
            facts = video.get_meta_data()
        assert facts["fps"] == {"LTX-Video": 25, "LTX-2": 24}.get(name, BY_NAME[name].fps)
        assert (facts.get("audio_codec") == "aac") == (name == "LTX-2")


@pytest.mark.parametrize(
    "name",
    [pytest.param(r.name, marks=[pytest.mark.full] * (r.name != "Cosmos")) for r in RECIPES if r.needs],
)
def test_a_missing_package_is_named_before_the_download(mindsd, folder_of, monkeypatch, name):
    assert recipe_of(Checkpoint.read(str(folder_of(name)))).name == name
    monkeypatch.setattr(weights, "find_spec", lambda _: None)
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    Image.new("RGB", (32, 32)).save("cat.png")
    result = mindsd(*recipe_commands.COMMANDS[name], "--model", folder_of(name))
    assert result.code == 2
    assert f"{name} needs {' and '.join(BY_NAME[name].needs)}; install" in result.err


@pytest.mark.full
def test_flux_3_takes_the_prompt_as_given_where_its_index_has_no_upsampler(folder_of, tmp_path):
    index = json.loads((folder_of("FLUX 3") / "modular_model_index.json").read_text())
    (tmp_path / "modular_model_index.json").write_text(json.dumps({k: v for k, v in index.items() if "upsa" not in k}))
    whole, bare = (list(Checkpoint.read(str(x)).pipeline.blocks.sub_blocks) for x in (folder_of("FLUX 3"), tmp_path))
    assert whole == ["prompt_upsampler", *bare]


def test_the_makers_settings_are_the_defaults_and_a_flag_overrides_each(folder_of):
    small = call_of(folder_of("Wan 2.2 TI2V 5B")).settings
    assert small == dict(recipe="Wan 2.2 TI2V 5B", width=1280, height=704, frames=121, steps=50, guidance=5, fps=24)  # noqa: C408
    experts = folder_of("Wan 2.2 T2V A14B")
    expected = {"prompt": "a cat", "height": 720, "width": 1280, "num_frames": 81, "num_inference_steps": 40}
    assert call_of(experts).arguments == {**expected, "guidance_scale": 4, "guidance_scale_2": 3}
    own = call_of(experts, height=32, width=48, frames=5, steps=4, guidance=1).arguments
    assert own == {
        **expected,
        "height": 32,
        "width": 48,
        "num_frames": 5,
        "num_inference_steps": 4,
        "guidance_scale": 1,
    }


@pytest.mark.full
def test_image_models_are_guided_as_their_makers_say(folder_of):
    qwen = call_of(folder_of("Qwen-Image")).arguments
    assert (qwen["true_cfg_scale"], qwen["negative_prompt"]) == (4, " ")
    turbo = call_of(folder_of("Z-Image-Turbo")).arguments
    assert (turbo["num_inference_steps"], turbo["guidance_scale"]) == (8, 0)


@pytest.mark.parametrize(
    ("name", "picture", "given", "size"),
    [
        ("Wan 2.1 I2V 480p", (480, 832), {}, (480, 832)),
        ("Wan 2.1 I2V 720p", (1080, 1920), {}, (720, 1280)),
        ("Wan 2.1 I2V 720p", (50, 50), {}, (960, 960)),
        ("Wan 2.1 I2V 720p", (100, 200), {"width": 320}, (320, 640)),
        ("Wan 2.2 TI2V 5B", (352, 640), {}, (704, 1280)),
        ("CogVideoX 5B I2V", (100, 200), {}, (64, 64)),  # the only size of the tiny model
    ],
)
def test_a_picture_keeps_its_shape(folder_of, tmp_path, name, picture, given, size):
    Image.new("RGB", picture).save(tmp_path / "a.png")
    arguments = call_of(folder_of(name), image=tmp_path / "a.png", **given).arguments
    assert (arguments["width"], arguments["height"]) == size
    assert arguments["image"].width / arguments["image"].height == size[0] / size[1]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("Wan 2.2 TI2V 5B", "--height 720", "divisible by 32; write 704 or 736"),
        ("CogVideoX 5B I2V", "--image cat.png --width 32", "only a width of 64"),
        ("Wan 2.2 T2V A14B", "--image cat.png", "--image is not taken"),
        ("Wan 2.2 TI2V 5B", "--output a.jpg", "holds one picture"),
        ("CogVideoX 1.5", "--video cat.png", "needs a video of at least 8"),
        pytest.param("Wan Animate", "--image cat.png", "needs --arg pose_video", marks=pytest.mark.full),
        pytest.param("HunyuanVideo 1.5", "--width 640", "give both, or neither", marks=pytest.mark.full),
    ],
)
def test_refused_before_the_download(mindsd, folder_of, monkeypatch, name, flags, message):
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    Image.new("RGB", (32, 32)).save("cat.png")
    result = mindsd("generate", "--model", folder_of(name), "--prompt", "a", *flags.split())
    assert result.code == 2
    assert message in result.err


def test_a_length_that_the_model_does_not_take_is_refused():
    """Not through the command, which first asks for the torchvision that this model needs."""
    recipe = next(recipe for recipe in RECIPES if recipe.name == "MiniMax-H3")
    with pytest.raises(MindsdError, match="frames 81: MiniMax-H3 takes from 108 to 345"):
        framing.check_size(Request(frames=81), recipe)


@pytest.mark.parametrize(
    "command", ["generate", *(pytest.param(x, marks=pytest.mark.full) for x in ("compare", "tune"))]
)
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("rules: [{model: unet, sparsity: 0.5}]", "'unet' is not a model here"),
        ("cache: {}", "does not support Wan"),
        ("backend: npu", "backend: npu cannot run on cpu"),
        ("{backend: cpu, precision: 8bit}", "precision: 8bit cannot run on cpu, because it has no 8-bit kernel"),
    ],
)
def test_a_config_that_patch_would_refuse_fails_before_the_download(
    mindsd, folder_of, monkeypatch, command, config, message
):
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    monkeypatch.setitem(FAMILIES, "WanTransformer3DModel", replace(FAMILIES["WanTransformer3DModel"], cacheable=False))
    Path("my.yaml").write_text(config)
    model = folder_of("Wan 2.2 TI2V 5B")
    result = mindsd(command, "--model", model, "--prompt", "a", "--config", "my.yaml", "--device", "cpu")
    assert result.code == 2
    assert message in result.err


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "cpu"},
        {"backend": "npu", "method": "dense"},
        {"precision": "8bit"},
        {"precision": "8bit", "backend": "reference"},
    ],
)
def test_a_back_end_that_runs_or_is_never_asked_passes_that_check(settings):
    assert checks.check_backend(load_config(settings), torch.device("cpu")) is None


def test_a_back_end_that_only_a_rule_asks_is_checked_too():
    config = load_config({"backend": "npu", "method": "dense", "rules": [{"layers": 0, "method": "window"}]})
    with pytest.raises(MindsdError, match="backend: npu cannot run on cpu"):
        checks.check_backend(config, torch.device("cpu"))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in SELF_SUFFICIENT]
)
def test_a_config_that_suits_passes_that_check(folder_of, name):
    rules = [{"model": "transformer_2" if name.startswith("Wan 2.2") else "transformer", "sparsity": 0.5}]
    config = load_config(cache={"budget": 0.5}, rules=rules)
    assert Session(folder_of(name), config).resolved.skeleton is not None


def test_a_tokenizer_that_does_not_load_is_found_before_the_weights(mindsd, monkeypatch):
    (checkpoints.save("CogVideoX 5B", Path("cog")) / "tokenizer/spiece.model").write_text("version https://git-lfs")
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    assert "its tokenizer, a T5Tokenizer, does not load" in mindsd("generate", "--model", "cog", "--prompt", "a").err


def test_a_hub_id_loads_from_the_cache(mindsd, monkeypatch):
    repo, commit = Path("cache/models--makers--tiny"), "0" * 40
    checkpoints.save("Wan 2.2 TI2V 5B", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "cache")
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", "cache", raising=False)  # transformers 4's copy
    result = mindsd("generate", "--model", "makers/tiny", "--prompt", "a cat", *SMALL, "--frames", 1)
    assert result.code == 0, result.err
    assert "Settings for Wan 2.2 TI2V 5B" in result.out


def test_hunyuan_video_keeps_the_spaces_of_a_prompt(folder_of):
    pipe = Session(folder_of("HunyuanVideo")).load()
    assert pipe.tokenizer("a cat walks").input_ids == checkpoints.byte_level().encode("a cat walks").ids
    assert pipe.vae.use_tiling


def test_a_half_type_of_a_recipe_is_for_accelerators_and_gives_way_to_the_flag(folder_of):
    checkpoint = Checkpoint.read(str(folder_of("CogVideoX 2B")))
    for flag, device, expected in (
        ("auto", "cuda", "float16"),
        ("bf16", "cuda", "bfloat16"),
        ("auto", "cpu", "bfloat16"),
    ):
        options = ModelSpec(dtype=flag)
        dtypes = placing.dtypes_for(checkpoint, recipe_of(checkpoint), options, torch.device(device), torch.bfloat16)
        assert dtypes == {"default": getattr(torch, expected)}


def test_a_batch_of_wan_5b_may_mix_rows_with_and_without_a_picture(mindsd, folder_of, calls):
    Image.new("RGB", (32, 32), "red").save("cat.png")
    Path("rows.csv").write_text("prompt,image\na cat,\na cat,cat.png\n")
    command = ("generate", "--model", folder_of("Wan 2.2 TI2V 5B"), *SMALL, "--frames", 5)
    assert mindsd(*command, "--prompts", "rows.csv", "--output", "out").code == 0
    assert mindsd(*command, "--prompt", "a cat", "--image", "cat.png", "--output", "alone.mp4").code == 0
    kinds = [diffusers.WanPipeline, *[diffusers.WanImageToVideoPipeline] * 2]
    assert all(isinstance(pipe, kind) for (pipe, _), kind in zip(calls, kinds, strict=True))
    first, second = map(json.loads, Path("out/results.jsonl").read_text().splitlines())
    assert Path("out", second["output"]).read_bytes() == Path("alone.mp4").read_bytes()
    assert first["report"]["dense_calls"] == second["report"]["dense_calls"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [
        ("LTX-Video", "--image cat.png", "LTXImageToVideoPipeline"),
        ("LTX-Video", "--video pose.mp4 --frames 17", "LTXConditionPipeline"),
        ("LTX-2", "--image cat.png", "LTX2ImageToVideoPipeline"),
        ("CogVideoX 5B", "--video walk.mp4", "CogVideoXVideoToVideoPipeline"),
        ("CogVideoX 1.5", "--video walk.mp4 --frames 10", "CogVideoXVideoToVideoPipeline"),
        ("SkyReels-V2 DF", "--video walk.mp4 --frames 21", "SkyReelsV2DiffusionForcingVideoToVideoPipeline"),
        ("SkyReels-V2 DF", "--image cat.png", "SkyReelsV2DiffusionForcingImageToVideoPipeline"),
    ],
)
def test_an_input_picks_the_pipeline_that_takes_it(mindsd, folder_of, calls, name, flags, kind):
    recipe_commands.write_inputs(Path())
    result = mindsd(*recipe_commands.on_folder(name, folder_of(name)), *flags.split())
    assert result.code == 0, result.err
    assert isinstance(calls[0][0], getattr(diffusers, kind))


@pytest.mark.full
def test_guidance_reaches_a_guider(mindsd, folder_of):
    command = (
        "generate",
        "--model",
        folder_of("HunyuanVideo 1.5"),
        "--prompt",
        "a cat",
        *SMALL,
        "--frames",
        1,
        "--json",
    )
    own, none = (json.loads(mindsd(*command, *flags).out) for flags in ((), ("--guidance", 1)))
    assert (own["settings"]["guidance"], none["settings"]["guidance"]) == (6, 1)
    assert sum(own["report"]["dense_calls"].values()) == 2 * sum(none["report"]["dense_calls"].values())


@pytest.mark.full
def test_the_sound_of_ltx_2_is_in_the_file(mindsd, folder_of, monkeypatch):
    tone = torch.sin(torch.arange(12_000) * 2 * torch.pi * 440 / 24_000) / 2
    folder = folder_of("LTX-2")
    monkeypatch.setattr(diffusers.pipelines.ltx2.LTX2Vocoder, "forward", lambda *_: torch.stack([tone, 0 * tone])[None])
    assert mindsd(*recipe_commands.on_folder("LTX-2", folder), "--output", "a.mp4").code == 0
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", "a.mp4", "-f", "f32le", "-"]
    left, right = np.frombuffer(subprocess.run(command, capture_output=True).stdout, np.float32).reshape(-1, 2).T
    assert np.corrcoef(left[:11_000], tone[:11_000])[0, 1] > 0.99
    assert np.abs(right).max() < 0.01


@pytest.mark.full
@pytest.mark.skipif(not has_diffusers("0.43"), reason="the layout of a modular index has changed since")
def test_a_modular_folder_equals_the_standard_one(mindsd, folder_of):
    checkpoints.save("Wan 2.1 T2V", Path("modular").absolute(), "WanModularPipeline")
    flags = (
        "--prompt",
        "a cat",
        *SMALL,
        "--frames",
        1,
        "--guidance",
        3,
        "--flow-shift",
        2,
        "--negative-prompt",
        "a dog",
    )
    for name, model in (("a.png", "modular"), ("b.png", folder_of("Wan 2.1 T2V"))):
        result = mindsd("generate", "--model", model, *flags, "--output", name)
        assert result.code == 0, result.err
    modular, standard = (np.asarray(Image.open(name), dtype=int) for name in ("a.png", "b.png"))
    assert np.abs(modular - standard).max() <= 1
    assert "did you mean" in mindsd("generate", "--model", "modular", *flags, "--arg", "sigma=1").err
