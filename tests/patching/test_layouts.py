"""Marked tokens show that each family's layout is the real one."""

import pytest
import torch

from mindsd_kit import patch
from mindsd_kit.layout import Span
from mindsd_kit.runtime.engine import Engine
from tests.support import pipelines


@pytest.fixture
def seen(monkeypatch):
    calls, real = [], Engine.attend

    def spy(self, q, k, v, layout, *rest):
        calls.append((v, layout))
        return real(self, q, k, v, layout, *rest)

    monkeypatch.setattr(Engine, "attend", spy)
    return calls


def changed_positions(seen):
    """Where the first layer's values differ between two forward passes."""
    return (seen[0][0] != seen[len(seen) // 2][0]).any(dim=(0, 1, 3)).nonzero().flatten().tolist()


def test_wan(seen):
    job = pipelines.wan()
    patch(job.pipe, "rainfusion")
    frames, height, width = pipelines.WAN_GRID
    latents = torch.randn(1, 4, frames, 2 * height, 2 * width)
    job(latents=latents.clone(), num_inference_steps=1)
    latents[0, :, 3, 2 * 5, 2 * 7] += 1
    job(latents=latents, num_inference_steps=1)
    assert seen[0][1].spans == (Span.of_grid(pipelines.WAN_GRID),)
    assert changed_positions(seen) == [(3 * height + 5) * width + 7]


def test_flux(seen):
    job = pipelines.flux()
    patch(job.pipe, "rainfusion")
    _, height, width = pipelines.FLUX_GRID
    picture = torch.randn(1, 4, 2 * height, 2 * width)
    for _ in range(2):
        job(latents=job.pipe._pack_latents(picture, *picture.shape), num_inference_steps=1)
        picture[0, :, 2 * 5, 2 * 7] += 1
        job.arguments["prompt_embeds"][0, 2] += 1
    assert seen[0][1].spans == (Span(pipelines.TEXT_LEN), Span.of_grid(pipelines.FLUX_GRID))
    assert changed_positions(seen) == [2, pipelines.TEXT_LEN + 5 * width + 7]


def test_flux_reference_images_and_ids_that_form_no_grid(seen):
    model = pipelines.flux_transformer()
    handle = patch(model, {"min_tokens": 0})
    ids = torch.cat([torch.cartesian_prod(torch.tensor([n]), torch.arange(4 + n), torch.arange(6)) for n in (0, 1)])
    text = torch.randn(1, 3, pipelines.WIDTH)
    for order in (torch.arange(54), torch.randperm(54)):
        model(torch.randn(1, 54, 16), text, text[:, 0], torch.tensor([0.5]), ids[order], torch.zeros(3, 3))
    assert seen[0][1].spans == (Span(3), Span.of_grid((1, 4, 6)), Span.of_grid((1, 5, 6)))
    assert handle.report().dense_calls == {"the tokens form no grid": 3}
