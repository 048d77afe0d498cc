import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file

from mindsd_kit import MindsdError, Session
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.errors import BusyError
from mindsd_kit.generation import upstream
from mindsd_kit.generation.io.encoding import Clip
from mindsd_kit.generation.result import write_file
from mindsd_kit.patching.patch_state import patch_of
from tests.support import pipelines

SMALL = {"steps": 2, "frames": 1, "height": 16, "width": 16}
CALL = {"num_inference_steps": 2, "num_frames": 1, "height": 16, "width": 16}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    pipelines.complete_wan().save_pretrained(folder / "wan")
    layer = "transformer.blocks.0.attn1.to_v"
    for name, width in (("style", 48), ("wide", 64)):
        matrices = {"lora_A": torch.randn(2, width), "lora_B": torch.randn(width, 2)}
        save_file({f"{layer}.{key}.weight": x for key, x in matrices.items()}, folder / f"{name}.safetensors")
    return folder / "wan"


def stock(pipe, *prompt, seed=0, **call):
    frames = pipe(*prompt, **CALL, **call, generator=torch.Generator().manual_seed(seed)).frames[0]
    return (frames * 255).round().astype(np.uint8)


def test_the_demo_gives_the_pipelines_frames_and_a_file_with_its_settings(tmp_path):
    with Session(None, "dense") as session:
        result = session.generate("a blue square", seed=3, **SMALL)
        session.generate("a blue square", seed=3, **SMALL, output=tmp_path / "direct.png")
    assert np.array_equal(result.frames, stock(load_demo_pipeline(), "a blue square", seed=3))
    result.save(tmp_path / "saved.png")
    assert (tmp_path / "saved.png").read_bytes() == (tmp_path / "direct.png").read_bytes()
    with Image.open(tmp_path / "saved.png") as image:
        assert np.array_equal(image, result.frames[0])
        assert json.loads(image.info["Comment"])["settings"] == result.settings
    with pytest.raises(MindsdError, match="add overwrite=True"):
        result.save(tmp_path / "saved.png")


def test_requests_change_loras_and_take_the_pipelines_own_arguments(wan):
    session, pipe = Session(wan, lora=wan.parent / "style.safetensors", dtype=torch.float32), pipelines.complete_wan()
    styled = session.generate("a cat", **SMALL).frames
    plain = session.generate("a cat", **CALL, lora=[], guidance_scale=2, max_sequence_length=4)
    assert np.array_equal(plain.frames, stock(pipe, "a cat", guidance_scale=2, max_sequence_length=4))
    assert plain.settings["max_sequence_length"] == 4
    pipe.load_lora_weights(wan.parent, weight_name="style.safetensors")
    assert np.array_equal(styled, stock(pipe, "a cat"))
    assert np.array_equal(styled, session.generate("a cat", **SMALL).frames)


def test_a_built_pipeline_takes_images_in_memory_and_is_unpatched_afterwards():
    pipe, image = pipelines.complete_wan(image_to_video=True), Image.new("RGB", (16, 16), "red")
    with Session(pipe, "dense", strict=True) as session:
        assert (session.load(), session.config.strict) == (pipe, True)
        frames = session.generate("a cat", image=image, **SMALL).frames
    assert patch_of(pipe) is None
    assert np.array_equal(frames, stock(pipe, image, "a cat"))
    with pytest.raises(MindsdError, match="closed"):
        session.generate("a cat", image=image)


@pytest.mark.parametrize("closes", [True, False])
def test_a_lora_does_not_outlive_its_session(wan, closes):
    pipe = pipelines.complete_wan()
    plain, first = stock(pipe, "a cat"), Session(pipe, "dense")
    assert not np.array_equal(first.generate("a cat", lora=wan.parent / "style.safetensors", **SMALL).frames, plain)
    if closes:
        first.close()
        assert np.array_equal(stock(pipe, "a cat"), plain)
    assert np.array_equal(Session(pipe, "dense").generate("a cat", **SMALL).frames, plain)


def test_a_refused_request_leaves_a_direct_call_of_the_pipeline_alone(wan):
    session = Session(wan, "dense")
    pipe, errors = session.load(), []

    def interfere(*given):
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(session.generate, "a", lora=wan.parent / "style.safetensors", **SMALL)
            errors.append(type(second.exception()))
        return {}

    assert np.array_equal(
        stock(pipe, "a cat", callback_on_step_end=interfere), stock(pipelines.complete_wan(), "a cat")
    )
    assert errors == [BusyError] * 2


def test_the_file_records_its_quality_and_too_wide_a_one_is_refused(tmp_path):
    result = Session(None, "dense").generate(**SMALL)
    result.save(tmp_path / "a.jpg", quality=3)
    assert json.loads(Image.open(tmp_path / "a.jpg").getexif()[ExifTags.Base.ImageDescription])["video_quality"] == 3
    with pytest.raises(MindsdError, match=r"a \.webp file cannot hold"):
        write_file(Clip(np.zeros((1, 2, 16384, 3), np.uint8)), tmp_path / "wide.webp", False, None)
    assert [file.name for file in tmp_path.iterdir()] == ["a.jpg"]


def test_closing_frees_the_weights(wan):
    with Session(wan) as session:
        session.generate("a cat", **SMALL)
        transformer = weakref.ref(session.load().transformer)
    gc.collect()
    assert transformer() is None


@pytest.mark.parametrize("kind", ["a bar that is iterated", "a bar that is updated"])
def test_steps_are_told_and_can_cancel(wan, kind):
    session, prompt, steps = (Session(), "red", []) if "iterated" in kind else (Session(wan), "a cat", [])
    whole = session.generate(prompt, **SMALL, on_step=lambda *step: steps.append(step)).frames
    assert steps == [(1, 2), (2, 2)]

    def cancel(done, total):
        steps.append(done)
        raise KeyError("enough")

    with pytest.raises(KeyError, match="enough"):
        session.generate(prompt, **SMALL, on_step=cancel)
    assert steps[2:] == [1]
    assert np.array_equal(session.generate(prompt, **SMALL).frames, whole)


def test_the_bars_that_are_found_in_a_modular_pipeline_are_not_copies():
    pipe = diffusers.StableDiffusionXLAutoBlocks().init_pipeline()
    first, second = upstream.progress_bar_owners(pipe), upstream.progress_bar_owners(pipe)
    assert first
    assert list(map(id, first)) == list(map(id, second))


def test_a_second_call_is_refused_and_does_not_disturb_the_first():
    session, started, go_on = Session(), threading.Event(), threading.Event()
    alone = session.generate(**SMALL).frames
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(session.generate, **SMALL, on_step=lambda *_: (started.set(), go_on.wait(60)))
        assert started.wait(60)
        try:
            for second in (lambda: session.generate(**SMALL), session.close):
                with pytest.raises(BusyError, match="in use"):
                    second()
        finally:
            go_on.set()
        assert np.array_equal(first.result().frames, alone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ofload": True}, "did you mean 'offload'"),
        ({"offload": "yes"}, "valid boolean"),
        ({"flow_shift": -1}, "from 0.01 to 1000"),
        ({"lora": [1]}, "must be a path"),
        ({"sparsity": 7}, "sparsity"),
        ({"model": 5}, "must be a hub id"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(MindsdError, match=message):
        Session(**options)


def test_a_wrong_request_loads_no_weights(wan, monkeypatch):
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    session = Session(wan)
    for settings, message in [
        ({"steps": 0}, "steps: 0"),
        ({"steps": 2, "num_inference_steps": 3}, "given twice"),
        ({"height": 30}, "divisible by 16"),
        ({"max_sequence_lenght": 8}, "did you mean 'max_sequence_length'"),
        ({"generator": torch.Generator()}, "seed"),
        ({"guidance_scale_2": 3}, "WanPipeline refuses this request"),
        ({"lora": wan.parent / "wide.safetensors"}, "does not fit"),
        ({"output": wan / "a.avi"}, "end the name with"),
        ({"output": wan / "a.jpg"}, "this is a video"),
        ({"output": wan / "a.mp4", "quality": 11}, "from 1 to 10"),
        ({"overwrite": True}, "add output"),
    ]:
        with pytest.raises(MindsdError, match=message):
            session.generate("a cat", **settings)
