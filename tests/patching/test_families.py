"""Every family, through its stock pipeline."""

import math

import diffusers
import pytest
import torch

from mindsd_kit import patch, unpatch
from mindsd_kit.layout import Span
from mindsd_kit.models import FAMILIES, grids
from mindsd_kit.sparse.engine import Engine
from tests.support import families, oracle, pipelines


@pytest.fixture(params=families.BUILDERS)
def built(request, monkeypatch):
    edit = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit"
    monkeypatch.setattr(f"{edit}.calculate_dimensions", lambda area, ratio: (96, 64, None))
    return families.build(request.param)


@pytest.fixture
def seen(monkeypatch):
    """The values, layout and layer number of each sparse call."""
    calls, real = [], Engine.attend

    def spy(self, q, k, v, layout, layer, *rest):
        calls.append((v, layout, layer.number))
        return real(self, q, k, v, layout, layer, *rest)

    monkeypatch.setattr(Engine, "attend", spy)
    return calls


def quick_only(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in families.BUILDERS]


@pytest.mark.parametrize("built", quick_only("wan", "chroma"), indirect=True)
def test_exact_at_sparsity_zero_on_schedule_and_undone(built, seen):
    job, expected = built
    before = job()
    handle = patch(
        job.pipe, {"sparsity": 0, "min_tokens": 0, "dense_first_steps": 1, "dense_last_steps": 1}, strict=True
    )
    oracle.assert_matches(job(), before)
    assert handle.report().dense_calls == {"dense_first_steps": expected.layers, "dense_last_steps": expected.layers}
    assert [layer for *_, layer in seen] == list(range(expected.layers)) * 2
    unpatch(job.pipe)
    assert torch.equal(job(), before)


def most_changed(job, seen, **changes):
    """How much each token of the first sparse layer's values moves under the changes."""
    values = []
    for arguments in ({}, changes):
        seen.clear()
        job(num_inference_steps=2, **arguments)
        values.append(seen[0][0])
    return (values[0] - values[1]).square().sum(dim=(0, 1, 3))


def span_at(layout, position):
    return [span for span in layout.spans for _ in range(span.length)][position]


@pytest.mark.parametrize("built", quick_only("wan", "hunyuan_video", "cogvideox", "ltx", "flux", "sd"), indirect=True)
def test_marked_tokens_arrive_where_the_layout_says(built, seen):
    job, expected = built
    patch(job.pipe, {"min_tokens": 0})
    if isinstance(job.pipe, diffusers.LTXConditionPipeline):
        job.arguments["denoise_strength"] = 0.5  # At full strength, it discards the latents.
    (frames, height, width), latents = expected.grids[0], job.arguments["latents"].clone()
    frame, row, column = frames - 1, 2, 5
    marked = latents[0].transpose(0, 1) if "CogVideoX" in type(job.model).__name__ else latents[0]
    marked = marked if marked.ndim == 4 else marked[:, None]
    marked[
        0, frame * marked.shape[1] // frames, row * marked.shape[2] // height, column * marked.shape[3] // width
    ] += 3
    peak = divmod(int(most_changed(job, seen, latents=latents).argmax()) - expected.before - expected.history, width)
    spread = 1 if "UNet" in type(job.model).__name__ else 0  # Its convolutions come first.
    assert peak == pytest.approx((frame * height + row, column), abs=spread)

    layout = seen[0][1]
    before, after = ([Span(n)] * bool(n) for n in (expected.before + expected.history, expected.after))
    picture = Span.of_grid(expected.grids[0], expected.conditioning)
    assert layout.spans == (*before, picture, *map(Span.of_grid, expected.grids[1:]), *after)
    assert (0 if layout.key_mask is None else int((~layout.key_mask).sum())) == expected.padding


WITH_TEXT = ["hunyuan_video", "hunyuan_video_15", "framepack", "cogvideox", "minimax_h3", "mochi"]
WITH_TEXT += ["flux", "flux_2", "flux_3", "chroma", "qwen_image", "sd3", "z_image"]


@pytest.mark.parametrize("name", WITH_TEXT)
def test_marked_text_arrives_among_the_exact_unpadded_tokens(name, seen):
    job, _ = families.build(name)
    patch(job.pipe, {"min_tokens": 0, "dense_first_layers": int(name in ("z_image", "flux_3"))})  # Those see no text.
    text = job.arguments["prompt_embeds"]
    marked = (text[0][None] if name == "z_image" else text).clone()
    marked[0, 2] = torch.randn(pipelines.WIDTH)
    position = int(most_changed(job, seen, prompt_embeds=list(marked) if name == "z_image" else marked).argmax())
    layout = seen[0][1]
    assert span_at(layout, position).grid is None
    assert layout.key_mask is None or layout.key_mask[0, position]


@pytest.mark.parametrize("built", ["flux_kontext", "flux_2", "qwen_image_edit"], indirect=True)
def test_a_reference_image_arrives_in_its_own_grid(built, seen):
    job, expected = built
    patch(job.pipe, {"min_tokens": 0})
    image = job.arguments["image"]
    turned = [image[0].rotate(180), image[1]] if isinstance(image, list) else image.rotate(180)
    start = expected.before + math.prod(expected.grids[0])
    assert most_changed(job, seen, image=turned).nonzero().flatten().tolist() == list(range(start, start + 24))


def test_flux_3s_references_join_in_its_later_blocks(seen):
    job, _ = families.build("flux_3")
    patch(job.pipe, {"min_tokens": 0, "dense_first_layers": 1})
    first, second = job.arguments["image_cond_latents"]
    marked = second.clone()
    marked[0, 0, 3, 1] += 3
    start = pipelines.TEXT_LEN + 10 * 14 + 4 * 6
    assert int(most_changed(job, seen, image_cond_latents=[first, marked]).argmax()) == start + 3 * 4 + 1
    assert [span.grid for span in seen[0][1].spans] == [None, (1, 10, 14), (1, 4, 6), (1, 5, 4)]


@pytest.mark.parametrize(
    ("name", "argument"), [("minimax_h3", "audio_latents"), ("minimax_h3", "condition_latents"), ("framepack", "image")]
)
def test_sound_and_conditioning_images_arrive_outside_the_grid(name, argument, seen):
    job, _ = families.build(name)
    patch(job.pipe, {"min_tokens": 0})
    old = job.arguments[argument]
    new = old.rotate(180) if argument == "image" else old[::-1] if isinstance(old, list) else -old
    changed = most_changed(job, seen, **{argument: new}).nonzero().flatten().tolist()
    assert {span_at(seen[0][1], position).grid for position in changed} == {None}


def test_ltx_2s_sound_is_never_sparse_and_a_block_that_guidance_skips_is_no_fallback(seen):
    job, _ = families.build("ltx_2")
    guided = {"stg_scale": 1.0, "spatio_temporal_guidance_blocks": [1], "num_inference_steps": 2}
    before = job(**guided)
    handle = patch(job.pipe, {"min_tokens": 0, "sparsity": 0, "strict": True})
    oracle.assert_matches(job(**guided), before)
    assert [(v.shape[2:], layer) for v, _, layer in seen] == [((180, 16), layer) for layer in (0, 1, 0)] * 2
    assert handle.report().dense_calls == {}


def test_chromas_floating_mask_stays_a_bias(seen):
    """Its own prompt encoding makes such a mask."""
    job, _ = families.build("chroma")
    job.arguments["prompt_attention_mask"] = job.arguments["prompt_attention_mask"].float()
    before = job()
    patch(job.pipe, {"min_tokens": 0, "sparsity": 0, "strict": True})
    oracle.assert_matches(job(), before)
    assert [layout.key_mask for _, layout, _ in seen] == [None] * 8


@pytest.mark.parametrize("name", ["hunyuan_video", "qwen_image"])
def test_a_sample_equals_its_solo_call_whatever_lies_under_the_padding(name):
    job, _ = families.build(name)
    patch(job.pipe, {"min_tokens": 0, "options": {"protect_first_frame": False}})
    mask_name = next(key for key in job.arguments if "mask" in key)
    size = {"height": 320, "width": 480, "num_inference_steps": 1}
    one = {key: x for key, x in job.arguments.items() if isinstance(x, torch.Tensor)}
    one["latents"] = torch.randn(*one["latents"].shape[:-2], 40, 60)
    two = {key: torch.cat([x, x.flip(1) if x.is_floating_point() else torch.ones_like(x)]) for key, x in one.items()}
    two["prompt_embeds"][two[mask_name] == 0] = 50.0
    oracle.assert_matches(job(**two, **size)[:1], job(**one, **size))


def test_positions_that_form_no_grid_run_dense():
    model = pipelines.flux_transformer()
    handle = patch(model, {"min_tokens": 0})
    ids = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(6.0))[torch.randperm(24)]
    text = torch.randn(1, 3, pipelines.WIDTH)
    model(torch.randn(1, 24, 16), text, text[:, 0], torch.tensor([0.5]), ids, torch.zeros(3, 3))
    assert handle.report().dense_calls == {"the tokens form no grid": 3}


def test_ltx_conditioning_tokens_come_before_the_grid():
    video = torch.cartesian_prod(torch.tensor([0.0, 1, 9]), 32 * torch.arange(4.0), 32 * torch.arange(5.0))
    keyframe = video[:20] + torch.tensor([17, 0, 0])
    found = grids.from_video_coords(torch.cat([keyframe, video]).T[None])
    assert FAMILIES["LTXVideoTransformer3DModel"].spans(found, 80) == (Span(20), Span.of_grid((3, 4, 5)))
    assert grids.from_video_coords(video[[0, 2, 1, *range(3, 60)]].T[None]) is None
