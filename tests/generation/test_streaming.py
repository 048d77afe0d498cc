import errno
import os
import threading

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from mindsd_kit import MindsdError, Session
from mindsd_kit.generation import streaming
from mindsd_kit.generation.io import encoding
from tests.support import checkpoints, pipelines, recipe_commands

SMALL = {"steps": 1, "height": 16, "width": 32, "guidance": 1}


@pytest.mark.parametrize(("frames", "dtype"), [(1, torch.float32), (13, torch.float32), (5, torch.bfloat16)])
def test_the_frames_are_those_of_the_stock_pipeline(tmp_path, frames, dtype):
    pipe = pipelines.complete_wan()
    pipe.vae.to(dtype)
    call = {"num_inference_steps": 1, "height": 16, "width": 32, "guidance_scale": 1, "num_frames": frames}
    stock = (pipe("a cat", **call, generator=torch.Generator().manual_seed(0)).frames[0] * 255).round()
    session = Session(pipe, "dense")
    assert np.array_equal(session.generate("a cat", **call).frames, stock)
    written = session.generate("a cat", **call, output=tmp_path / "a.png")
    assert (written.frames, written.shape) == (None, (frames, 16, 32))
    with Image.open(tmp_path / "a.png") as file:
        assert np.array_equal([np.asarray(frame) for frame in ImageSequence.Iterator(file)], stock)
    assert "decode" not in vars(pipe.vae)


def test_frames_reach_the_writer_while_later_ones_still_decode():
    pipe, has_begun, seen = pipelines.complete_wan(), threading.Event(), []
    # The fourth latent frame waits for the writer, which could never begin if it needed the whole video.
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: seen.append(len(seen) < 3 or has_begun.wait(60)))
    chunks = []

    def write(clip):
        for chunk in clip.frames:
            has_begun.set()
            chunks.append((len(chunk), chunk.dtype))

    Session(pipe, "dense").generate("a cat", **SMALL, frames=17, output=write)
    assert seen == [True] * 5
    assert chunks == [(length, np.uint8) for length in (1, 4, 4, 4, 4)]


@pytest.mark.parametrize(
    ("fault", "message"), [("decode", "the VAE broke"), ("nan", "output is not finite"), ("disk", "No space left")]
)
def test_a_failure_halfway_leaves_the_old_file_and_a_usable_session(tmp_path, monkeypatch, fault, message):
    pipe, calls, output = pipelines.complete_wan(), [], tmp_path / "a.mp4"
    output.write_text("precious")

    def spoil(_, __, frames):
        calls.append(1)
        if len(calls) == 4 and fault == "decode":
            raise RuntimeError("the VAE broke")
        return frames * torch.nan if len(calls) == 4 and fault == "nan" else frames

    def no_room(clip, path, *_):
        path.write_bytes(next(clip.frames).tobytes())
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    pipe.vae.decoder.register_forward_hook(spoil)
    session = Session(pipe, "dense")
    with monkeypatch.context() as patcher, pytest.raises(MindsdError, match=message):  # noqa: PT012
        if fault == "disk":
            patcher.setattr(encoding, "encode", no_room)
        session.generate("a cat", **SMALL, frames=29, output=output, overwrite=True)
    assert (os.listdir(tmp_path), output.read_text()) == (["a.mp4"], "precious")
    assert session.generate("a cat", **SMALL, frames=5, output=output, overwrite=True).shape[0] == 5


def test_a_decode_of_the_users_own_is_kept_and_previews_stay_out_of_the_result():
    pipe = pipelines.complete_wan()
    session, decode = Session(pipe, "dense"), pipe.vae.decode
    plain = session.generate("a cat", **SMALL, frames=5).frames

    def preview(pipeline, step, timestep, tensors):
        pipeline.vae.decode(tensors["latents"])
        return {}

    assert np.array_equal(session.generate("a cat", **SMALL, frames=5, callback_on_step_end=preview).frames, plain)
    pipe.vae.decode = lambda *given, **more: (decode(*given, **more)[0].flip(2),)
    assert np.array_equal(session.generate("a cat", **SMALL, frames=5).frames, plain[::-1])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("Wan 2.2 TI2V 5B", {"image": "cat.png"}),
        ("Wan 2.1 T2V", {"video": "walk.mp4"}),
        ("Wan VACE", {"reference_images": "cat.png"}),
        ("SkyReels-V2", {}),
        ("HunyuanVideo", {}),
        ("HunyuanVideo 1.5", {}),
        ("CogVideoX 1.5", {"frames": 25}),
        ("CogVideoX 5B I2V", {"image": "cat.png"}),
        ("Mochi", {"frames": 7}),
        ("LTX-Video", {"image": "cat.png"}),
    ],
)
def test_each_family_streams_what_it_would_return_and_repeats_from_its_cache(tmp_path, monkeypatch, name, inputs):
    monkeypatch.chdir(tmp_path)
    recipe_commands.write_inputs(tmp_path)
    session = Session(checkpoints.save(name, tmp_path / "model"), "dense", vae_tiling=False)
    settings = {"steps": 2, "height": 64, "width": 64, "frames": 9, **inputs}
    streamed = session.generate("a cat", **settings).frames
    assert streaming.can_stream(getattr(diffusers, type(session.load()).__name__), {})
    assert session._prompts.nbytes > 0
    monkeypatch.setattr(streaming, "_PIPELINES", ())
    assert np.array_equal(streamed, session.generate("a cat", **settings).frames)
