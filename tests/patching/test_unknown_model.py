"""The error for a model without a family ends in a snippet that works when pasted."""

from unittest import mock

import diffusers
import pytest
import torch

from mindsd_kit import MindsdError, patch
from mindsd_kit.experimental import Family, register_family
from mindsd_kit.models import FAMILIES, grids, unsupported
from tests.support import families, pipelines


@pytest.fixture(autouse=True)
def _table_restored():
    with mock.patch.dict(FAMILIES):
        yield


def paste(error):
    exec(str(error).partition("\n\n")[2], {})


def layouts(job):
    handle, calls = patch(job.pipe, {"min_tokens": 0, "dense_first_steps": 1, "strict": True}), []
    handle._engine.listener = calls.append
    job(num_inference_steps=2)
    return [[(span.length, span.grid) for span in call.layout.spans] for call in calls]


OTHERS = ("wan", "hunyuan_video", "ltx", "cosmos", "flux", "qwen_image", "pixart", "mochi")


@pytest.mark.parametrize("name", ["ltx_2", *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)])
@pytest.mark.parametrize("by_name", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_snippet_finds_what_the_table_knows(name, by_name):
    job, _ = families.build(name)
    with patch(job.pipe):
        expected, class_name = layouts(job), type(job.model).__name__
    del FAMILIES[class_name]
    with pytest.raises(MindsdError, match=f"cannot patch {class_name}") as raised:
        patch(job.pipe)
    paste(unsupported(class_name) if by_name else raised.value)
    assert layouts(job) == expected


def test_an_unknown_model_is_told_how_to_register():
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8).eval()
    with pytest.raises(
        MindsdError, match=r"(?s)WanTransformer3DModel.*register_family\('DiTTransformer2DModel'"
    ) as raised:
        patch(model)
    register_family("DiTTransformer2DModel", Family(["blocks.*.attn"], grids.image))
    with pytest.raises(MindsdError, match="named_modules"):
        patch(model)
    paste(raised.value)
    handle = patch(model, {"min_tokens": 0})
    model(torch.randn(1, 4, 8, 8), torch.tensor([5]), torch.tensor([1]))
    assert handle.report().sparse_calls == 2


def test_a_class_that_diffusers_lacks_gets_a_snippet_too():
    paste(unsupported("Tomorrow's model"))
    assert FAMILIES["Tomorrow's model"].grids(None, {"hidden_states": torch.zeros(1, 4, 3, 5, 7)}) == [(3, 5, 7)]


def test_the_draft_for_a_unet_counts_each_attention_call_once():
    job = pipelines.ddpm()
    with pytest.raises(MindsdError, match='patch\\(pipe, "turbo"\\) takes any denoiser') as raised:
        patch(job.pipe)
    paste(raised.value)
    handle = patch(job.pipe, {"min_tokens": 0, "dense_first_steps": 1, "strict": True})
    job(num_inference_steps=3)
    assert (handle.report().sparse_calls, handle.report().dense_calls) == (2 * 4, {"dense_first_steps": 4})


def test_a_denoiser_without_a_family_takes_turbo_and_dense():
    job = pipelines.ddpm()
    handle = patch(job.pipe, "turbo")
    job()
    assert handle.report().computed_steps == (0, 1, 2, 3)
    assert any("attention stays dense" in note and "register_family" in note for note in handle.report().notes)
    handle = patch(job.pipe, "dense", strict=True)
    job()
    assert handle.report().notes == ()
