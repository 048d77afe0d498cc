"""What people bring: videos, pictures for any argument, LoRAs and transformer files."""

import json
import shutil
from pathlib import Path

import diffusers
import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch._dynamo.utils import counters

from mindsd_kit import MindsdError, Session
from mindsd_kit.errors import OutOfMemoryError, suggest
from mindsd_kit.generation import running, session
from mindsd_kit.generation.io import encoding, media
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.rows import read_requests
from mindsd_kit.loading.resolve import resolve
from mindsd_kit.loading.spec import ModelSpec
from tests.support import checkpoints, pipelines

SMALL = ("--prompt", "a cat", "--steps", 1, "--height", 16, "--width", 16, "--frames", 1)
DOWN, UP = torch.randn(2, 48, generator=torch.Generator().manual_seed(0)), torch.linspace(-1, 1, 96).view(48, 2)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, recipe in (("wan", "Wan 2.1 T2V"), ("vace", "Wan VACE"), ("experts", "Wan 2.2 T2V A14B")):
        checkpoints.save(recipe, folder / name)
    return folder


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(model, **options):
    return Session(model, "dense", **options).load()


def save_lora(name, *layers, infix="lora_{}"):
    sides = (("A", DOWN), ("B", UP))
    save_file({f"{layer}.{infix.format(side)}.weight": x.clone() for layer in layers for side, x in sides}, name)


def change(layer):
    """What its LoRAs add to a layer's matrix."""
    eye = torch.eye(48)
    return (layer(eye) - layer.base_layer(eye)).T


def write_video(name="in.mp4", frames=7, height=64, width=32):
    encoding.encode(encoding.Clip(np.random.default_rng(0).random((frames, height, width, 3)), 12), Path(name), ".mp4")


def test_video_to_video_keeps_the_shape_length_and_rate(mindsd, models):
    write_video()
    result = mindsd("generate", "--model", models / "wan", "--video", "in.mp4", "--width", 16, "--steps", 2, "--json")
    assert result.code == 0, result.err
    assert "Using the first 5 frames" in result.err
    made = media.read_video(Path(json.loads(result.out)["output"]), "", 99)
    assert (len(made.frames), made.frames[0].size, made.fps) == (5, (16, 32), 12)
    assert "has only 7" in mindsd("generate", "--model", models / "wan", "--video", "in.mp4", "--frames", 9).err


def test_vace_takes_a_video_a_mask_and_references(models):
    write_video()
    write_video("short.mp4", 3)
    for name in ("red", "blue", "white"):
        Image.new("RGB", (8, 8), name).save(f"{name}.png")

    vace = Session(models / "vace")

    def arguments(*pairs, video=Path("in.mp4")):
        vace.check([request := Request(prompt="a", video=video, width=16, arg=pairs)])
        return vace.prepare(request).arguments

    found = arguments("mask=white.png", 'reference_images=["red.png", "blue.png"]')
    assert [picture.getpixel((0, 0)) for picture in found["reference_images"]] == [(255, 0, 0), (0, 0, 255)]
    assert (found["num_frames"], len(found["video"]), len(found["mask"])) == (5, 5, 5)
    assert len(arguments("mask=in.mp4")["mask"]) == 5
    assert len(arguments("reference_images=red.png", video=None)["reference_images"]) == 1
    for pair, video, message in [
        ("mask=short.mp4", Path("in.mp4"), "mask has 3 frames"),
        ("mask=white.png", None, "needs --video"),
        ("video=in.mp4", None, "use --video"),
        ("reference_images=[1]", None, "give a path"),
        ("reference_images=none.png", None, "none.png cannot be read"),
    ]:
        with pytest.raises(MindsdError, match=message):
            arguments(pair, video=video)


@pytest.mark.parametrize(
    ("layer", "infix"),
    [
        ("transformer.blocks.1.attn1.to_out.0", "lora_{}"),
        ("diffusion_model.blocks.1.self_attn.o", "lora_{}"),
        ("blocks.1.self_attn.o", "lora_{}.default"),
        ("pipe.dit.blocks.1.self_attn.o", "lora_{}.default"),
        ("base_model.model.blocks.1.attn1.to_out.0", "lora_{}"),
    ],
)
def test_a_lora_under_each_naming_at_its_strength(models, layer, infix):
    save_lora("a.safetensors", layer, infix=infix)
    pipe = load(models / "wan", lora=["a.safetensors:0.7", "a.safetensors:-20%"])
    torch.testing.assert_close(change(pipe.transformer.blocks[1].attn1.to_out[0]), 0.5 * UP @ DOWN)


def test_a_file_whose_name_ends_like_a_strength(models):
    save_lora("a:2", "transformer.blocks.0.attn1.to_q")
    torch.testing.assert_close(change(load(models / "wan", lora=["a:2"]).transformer.blocks[0].attn1.to_q), UP @ DOWN)
    for text in ("a:2:strong", "a:2:nan", "a:2:", "a:2:1000"):
        with pytest.raises(MindsdError, match="is no strength"):
            load(models / "wan", lora=[text])


@pytest.mark.parametrize("stray", ["transformer.blocks.7.attn1.to_q", "text_encoder.layers.0.q"])
def test_a_lora_that_fits_in_part_is_refused(models, stray):
    save_lora("a.safetensors", "transformer.blocks.0.attn1.to_q", stray)
    with pytest.raises(MindsdError, match=r"does not fit WanPipeline \((the model has no blocks.7|only 1 of its 2)"):
        resolve(ModelSpec(str(models / "wan"), lora=["a.safetensors"]))


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (AttributeError("gone"), ValueError, "although its layers fit"),
        (MemoryError(), OutOfMemoryError, "out of memory"),
    ],
)
def test_another_fault_is_not_blamed_on_the_lora(models, monkeypatch, fault, kind, message):
    def fail(*_, **__):
        raise fault

    save_lora("a.safetensors", "transformer.blocks.0.attn1.to_q")
    monkeypatch.setattr(diffusers.WanPipeline, "load_lora_into_transformer", fail)
    with pytest.raises(kind, match=message):
        load(models / "wan", lora=["a.safetensors"])


@pytest.mark.parametrize("prefix", ["", "transformer_2="])
def test_wan_with_only_its_second_expert(models, prefix):
    shutil.copytree(models / "experts", "low", ignore=shutil.ignore_patterns("transformer"))
    file = Path("low/model_index.json")
    index = {**json.loads(file.read_text()), "transformer": [None, None]}
    file.write_text(json.dumps(index))
    with pytest.raises(MindsdError, match='write "boundary_ratio": 1'):
        load("low")
    file.write_text(json.dumps({**index, "boundary_ratio": 1.0}))
    save_lora("a.safetensors", "diffusion_model.blocks.0.self_attn.q")
    pipe = load("low", lora=[f"{prefix}a.safetensors"])
    assert pipe.transformer is None
    torch.testing.assert_close(change(pipe.transformer_2.blocks[0].attn1.to_q), UP @ DOWN)


def test_rows_bring_their_own_loras_and_names(mindsd, models):
    Path("in").mkdir()
    save_lora("in/a.safetensors", "transformer.blocks.0.attn1.to_v")
    save_lora("in/bad.safetensors", "transformer.blocks.0.attn1.to_v", "transformer.blocks.9.attn1.to_v")
    rows = "name;lora\nstyled;a.safetensors:0,5\nbad;bad.safetensors\nplain;\n猫.webp;a.safetensors\n"
    Path("in/rows.csv").write_text(rows)
    command = ("generate", "--model", models / "wan", *SMALL)
    batch = (*command, "--prompts", "in/rows.csv", "--output", "out", "--resume", "--json")
    refused = mindsd(*batch)
    assert (refused.code, "Loading" in refused.err) == (2, False)
    assert "rows.csv:3: --lora in/bad.safetensors does not fit" in refused.err
    Path("in/rows.csv").write_text(rows := rows.replace("bad;bad.safetensors\n", ""))
    assert json.loads(mindsd(*batch).out)["generated"] == 3
    assert {file.name for file in Path("out").iterdir()} == {"styled.png", "plain.png", "猫.webp", "results.jsonl"}
    mindsd(*command, "--output", "plain.png")
    mindsd(*command, "--output", "styled.png", "--lora", "in/a.safetensors:0.5")
    assert all(Path(name).read_bytes() == Path("out", name).read_bytes() for name in ("plain.png", "styled.png"))
    assert not np.array_equal(Image.open("plain.png"), Image.open("styled.png"))

    Path("in/rows.csv").write_text(rows.replace("0,5", "0,6"))
    assert json.loads(mindsd(*batch).out)["skipped"] == 2
    assert Path("out/styled-2.png").exists()


def test_a_lora_that_is_gone_by_its_row_fails_that_row_only(mindsd, models, monkeypatch):
    save_lora("a.safetensors", "transformer.blocks.0.attn1.to_v")
    Path("rows.csv").write_text("name,lora\nstyled,a.safetensors\nplain,\n")
    load = session.load
    monkeypatch.setattr(session, "load", lambda *given: Path("a.safetensors").unlink() or load(*given))
    result = mindsd("generate", "--model", models / "wan", *SMALL, "--prompts", "rows.csv", "--output", "out")
    assert (result.code, Path("out/plain.png").exists()) == (1, True)
    assert "cannot be read any more" in result.out


@pytest.mark.parametrize("flag", [None, False])
def test_no_vae_tiling_holds_for_a_pipeline_that_came_with_it(flag):
    pipe = pipelines.complete_wan()
    pipe.vae.enable_tiling()
    assert Session(pipe, vae_tiling=flag).load().vae.use_tiling == (flag is None)


def test_the_last_image_of_a_row_reaches_the_call():
    Image.new("RGB", (8, 8), "red").save("a.png")
    Image.new("RGB", (8, 8), "blue").save("b.png")
    pipelines.complete_wan(image_to_video=True).save_pretrained("i2v")
    Path("rows.jsonl").write_text('{"image": "a.png", "last_image": "b.png"}')
    [request] = read_requests([Request()], Path("rows.jsonl"))
    assert Session("i2v").prepare(request).arguments["last_image"].getpixel((0, 0)) == (0, 0, 255)


def test_a_transformer_file_replaces_an_expert_that_is_then_never_read(models):
    shutil.copytree(models / "experts", "light")
    next(Path("light/transformer_2").glob("*.safetensors")).unlink()
    weights = pipelines.wan_transformer().state_dict()
    save_file(weights, "low.SFT")
    pipe = load("light", transformer=["transformer_2=low.SFT"])
    torch.testing.assert_close(pipe.transformer_2.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_transformer_file_gets_the_dtypes_of_the_folder(models, dtype):
    file = next((models / "wan/transformer").glob("*.safetensors"))
    loaded = [load(models / "wan", dtype=dtype, transformer=files).transformer for files in ([str(file)], None)]
    ours, stock = (dict([*model.named_parameters(), *model.named_buffers()]) for model in loaded)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert ours["scale_shift_table"].dtype == torch.float32 != ours["proj_out.weight"].dtype


@pytest.mark.full
def test_a_gguf_transformer_generates(mindsd, models):
    model = diffusers.WanVACETransformer3DModel.from_pretrained(models / "vace", subfolder="transformer")
    writer, kind = gguf.GGUFWriter("q8.gguf", "wan"), gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.state_dict().items():
        if ".attn1.to_" in name and weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    assert load(models / "vace", transformer=["q8.gguf"]).transformer.blocks[0].attn1.to_q.weight.dtype == torch.uint8
    for name, flags in (("full.png", ()), ("q8.png", ("--transformer", "q8.gguf"))):
        result = mindsd("generate", "--model", models / "vace", *SMALL, *flags, "--output", name)
        assert result.code == 0, result.err
    assert np.abs(np.asarray(Image.open("full.png"), dtype=int) - Image.open("q8.png")).max() <= 2


def test_transformer_files_that_do_not_fit(models):
    weights = pipelines.wan_transformer().state_dict()
    save_file({name: x for name, x in weights.items() if not name.startswith("blocks.2")}, "short")
    save_file(pipelines.wan_transformer(in_channels=12).state_dict(), "i2v")
    save_lora("style", "transformer.blocks.0.attn1.to_q")
    Path("page.gguf").write_text("<html>")
    Path("cut.gguf").write_bytes(b"GGUF\x03\0\0\0\x05")
    for text, message in [
        ("short", "name the --model"),
        ("i2v", "name the --model"),
        ("cut.gguf", "diffusers cannot load it"),
        ("style", "give it as --lora"),
        ("page.gguf", "cannot be read"),
        ("transformer_2=i2v", "has no transformer_2"),
    ]:
        with pytest.raises(MindsdError, match=message):
            load(models / "wan", transformer=[text])


def test_quantize_with_a_lora(mindsd, models):
    save_lora("a.safetensors", "transformer.blocks.0.attn1.to_v")
    layer = load(models / "wan", quantize="INT8", lora=["a.safetensors"]).transformer.blocks[0].attn1.to_v
    assert layer.base_layer.weight.dtype == torch.int8
    torch.testing.assert_close(change(layer), UP @ DOWN)
    assert "quantize int8" in mindsd("generate", "--steps", 1, "--frames", 1, "--height", 8, "--quantize", "int8").out


def test_rows_change_their_loras_on_a_quantized_model(mindsd, models):
    save_lora("a.safetensors", "transformer.blocks.0.attn1.to_v")
    Path("rows.csv").write_text("name,lora\nplain,\nstyled,a.safetensors\n")
    command = ("generate", "--model", models / "wan", *SMALL, "--quantize", "int8")
    result = mindsd(*command, "--prompts", "rows.csv", "--output", "out")
    assert result.code == 0, result.out
    mindsd(*command, "--output", "styled.png", "--lora", "a.safetensors")
    assert np.array_equal(Image.open("out/styled.png"), Image.open("styled.png"))
    assert not np.array_equal(Image.open("out/plain.png"), Image.open("styled.png"))


@pytest.mark.full
def test_compile_runs_the_real_compiler_and_gives_the_same_image(mindsd):
    torch.compiler.reset()
    graphs, command = counters["stats"]["unique_graphs"], ("generate", "--steps", 2, "--frames", 1, "--height", 8)
    result = mindsd(*command, "--compile", "--output", "compiled.png")
    mindsd(*command, "--output", "eager.png")
    compiled, eager = (np.asarray(Image.open(name), dtype=int) for name in ("compiled.png", "eager.png"))
    assert counters["stats"]["unique_graphs"] == graphs + 1  # one for all blocks and steps
    assert np.abs(compiled - eager).max() <= 1
    assert "compiled blocks" in result.out


def test_a_run_takes_a_seed_and_leaves_the_global_generator_alone():
    demo = Session()
    arguments = demo.prepare(Request(steps=1, frames=1, height=8, width=8)).arguments
    pipe, generator, before = demo.load(), torch.Generator(), torch.get_rng_state()
    frames, _ = running.run(pipe, arguments, 5)
    assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(frames, (255 * pipe(**arguments, generator=generator.manual_seed(5)).frames[0]).round())


@pytest.mark.parametrize(
    ("wrong", "offered"),
    [("ring", None), ("precision", None), ("last_image", None), ("imgae", "image"), ("Verison", "version")],
)
def test_only_a_near_miss_is_offered(wrong, offered):
    assert (
        suggest(wrong, ["version", "image"])
        == f"did you mean {offered!r}? " * bool(offered) + "Choose from: version, image"
    )
