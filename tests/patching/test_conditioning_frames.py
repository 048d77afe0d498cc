"""The frames that a user supplies stay exact, and no others."""

import diffusers
import pytest
import torch
from PIL import Image

from mindsd_kit import patch
from mindsd_kit.models import FAMILIES, conditioning
from tests.support import families, oracle
from tests.support.families.common import noise, picture, pixels

full = pytest.mark.full


def exact_frames(job, target=None, options=None, **changes):
    """With all else skipped, the frames whose queries get dense attention's result and whose keys every query sees."""
    config = {"method": "adaptive", "sparsity": 1, "min_tokens": 0, "options": options or {}}
    handle, calls = patch(target or job.pipe, config), []
    handle._engine.listener = calls.append
    job(num_inference_steps=2, **changes)
    call = calls[0]
    start, (frames, height, width) = call.layout.first_grid()
    real = None if call.layout.key_mask is None else call.layout.key_mask[:, None, None]
    results = (call.out, oracle.attention(call.q, call.k, call.v, real)[0])
    out, exact = (x[:, :, start : start + frames * height * width].chunk(frames, dim=2) for x in results)
    return [frame for frame in range(frames) if oracle.error(out[frame], exact[frame]) < 1e-5]


def longer(job, frames=5, references=0):
    """Frames of 64 tokens fill whole blocks, so that none is exact by chance."""
    grid = (frames, 8, 8)
    job.arguments.update(pixels(grid), latents=noise(4, frames + references, grid=grid))
    return job


@pytest.mark.parametrize("bare", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize("name", ["wan", "wan_i2v", "wan_ti2v", "hunyuan_video", "ltx_condition"])
def test_only_a_conditioning_first_frame_stays_exact(name, bare):
    job, _ = families.build(name)
    assert (0 in exact_frames(job, job.model if bare else None)) == (name == "wan_i2v")


def test_a_first_and_a_last_frame():
    job, last = longer(families.build("wan_i2v")[0]), {"last_image": picture(128, 128)}
    assert exact_frames(job, job.model, **last) == [0, 4]
    assert exact_frames(job, options={"protect_first_frame": False}, **last) == []


@pytest.mark.parametrize(
    ("kept", "references", "expected"),
    [
        ([0, 16], 1, [0, 1, 5]),
        pytest.param([], 0, [], marks=full),
        pytest.param([0], 0, [0], marks=full),
        pytest.param([6, 12], 0, [2, 3], marks=full),
        pytest.param(range(5), 2, [0, 1, 2, 3], marks=full),
    ],
)
def test_vace(kept, references, expected):
    job = longer(families.build("wan_vace")[0], references=references)
    masks = [Image.new("L", (128, 128), 0 if frame in kept else 255) for frame in range(17)]
    masks[2].paste(0, (0, 0, 64, 128))  # A frame that is kept only in part is no conditioning frame.
    job.arguments["reference_images"] = [picture(128, 128)] * references or None
    assert exact_frames(job, video=[picture(128, 128)] * 17, mask=masks) == expected
    assert exact_frames(job, job.model) == list(range(references))  # Nothing lingers.


def conditioning_frames(job, **changes):
    handle, calls = patch(job.pipe, {"min_tokens": 0, "strict": True}), []
    handle._engine.listener = calls.append
    job(num_inference_steps=2, **changes)
    return [(span.grid and span.grid[0], span.conditioning) for span in calls[0].layout.spans]


@full
def test_ltx_2s_first_frame_and_keyframes():
    job, _ = families.build("ltx_2", "LTX2ImageToVideoPipeline")
    assert conditioning_frames(job, image=picture(192, 320), image_crf=0, latents=None) == [(3, (0,))]
    from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

    job, _ = families.build("ltx_2", "LTX2ConditionPipeline")
    conditions = [LTX2VideoCondition(frames=picture(192, 320), index=index, crf=0) for index in (0, 1)]
    assert conditioning_frames(job, conditions=conditions, latents=None) == [(3, (0,)), (None, ())]


@full
def test_kandinskys_and_skyreels_pictures():
    vae = families.build("framepack")[0].pipe.vae
    job, _ = families.build("kandinsky", "Kandinsky5I2VPipeline", vae=vae)
    assert conditioning_frames(job, image=picture(96, 160), latents=None) == [(3, (0,))]
    job, _ = families.build("skyreels_forcing")
    assert conditioning_frames(job, last_image=picture(96, 160), latents=None) == [(4, (0, 3))]


def test_frames_with_a_lower_timestep_are_conditioning_frames():
    def found(name, timestep):
        inputs = {"timestep": torch.tensor(timestep), "hidden_states": torch.zeros(1, 4, 3, 2, 4)}
        return (
            FAMILIES[name]
            .visual_spans([(3, 1, 2)], type("Config", (), {"out_channels": 4}), inputs, None)[0]
            .conditioning
        )

    assert found("WanTransformer3DModel", [[0, 0, 900, 900, 0, 900]]) == (0,)
    assert found("WanTransformer3DModel", [[900] * 6, [500] * 6]) == ()
    assert found("LTXVideoTransformer3DModel", [[[0]] * 2 + [[900]] * 4 + [[0]] * 2]) == (2,)  # after a keyframe
    assert found("SkyReelsV2Transformer3DModel", [[20, 700, 900]]) == (0,)


def test_a_subclass_that_passes_its_arguments_on_still_takes_an_image():
    class Logged(diffusers.WanImageToVideoPipeline):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    assert conditioning.takes_first_frame(object.__new__(Logged), None)
