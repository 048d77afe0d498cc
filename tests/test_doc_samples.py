"""Runs every `python` sample of the manual, and checks that it did what its page says."""

import functools
import logging
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch

import mindsd_kit
from mindsd_kit.config.options import OPTION_READERS
from mindsd_kit.models import FAMILIES
from mindsd_kit.sparse.methods.table import METHODS
from tests.support import oracle, pipelines

ROOT = Path(__file__).parents[1]
SAMPLES = {
    f"{page.stem} {number}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S), 1)
}
STEPS = 12
SMALL = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": STEPS, "max_sequence_length": 8}


class SmallWan(diffusers.WanPipeline):
    def __call__(self, prompt):
        return super().__call__(prompt, **SMALL, generator=torch.Generator().manual_seed(0))


def small_wan():
    torch.manual_seed(0)
    pipe = SmallWan(**pipelines.complete_wan().components)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@functools.cache
def stock_video():
    return small_wan()("a cat walks through tall grass").frames[0]


def distance_from_stock(pipe):
    return abs(pipe("a cat walks through tall grass").frames[0] - stock_video()).max()


def turbo_halves_the_passes_and_is_removed(ran):
    assert (ran.video.shape, len(ran.handle.report().cached_steps)) == ((5, 32, 32, 3), STEPS // 2)
    assert distance_from_stock(ran.pipe) == 0


def the_later_patch_computes_a_third(ran):
    assert len(ran.handle.report().computed_steps) == int(0.33 * STEPS)


def the_decode_is_all_but_exact(ran):
    assert type(ran.pipe.vae) is not diffusers.AutoencoderKLWan or "decode" in vars(ran.pipe.vae)
    assert distance_from_stock(ran.pipe) < 1e-3


def the_mask_is_sparse_and_the_orders_are_permutations(ran):
    assert 0.2 <= ran.block_mask.float().mean() < 0.7
    assert all(order.sort().values.equal(torch.arange(1280)) for order in (ran.query_order, ran.key_order))


def the_generator_gets_its_option(ran):
    q, k = torch.randn(2, 1, 1, 1280, 8)
    mask, *_ = ran.masks.generate("band", q, k, grid=(5, 16, 16), sparsity=0.8, **ran.config.options)
    assert mask[0, 0, 0].tolist() == [True] * 4 + [False] * 6


def dense_is_exact_and_so_is_the_text(ran):
    expected = oracle.attention(*(x.transpose(1, 2) for x in (ran.q, ran.k, ran.v)))[0].transpose(1, 2)
    oracle.assert_matches(ran.dense, expected)
    oracle.assert_matches(ran.sparse[:, :100], expected[:, :100])
    assert not torch.allclose(ran.sparse, ran.dense, atol=1e-2)


def the_family_is_sparse(_):
    model = diffusers.DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=1).eval()
    with torch.no_grad(), mindsd_kit.patch(model, {"min_tokens": 0}) as handle:
        model(torch.randn(1, 4, 32, 32), torch.tensor([5]), torch.tensor([1]))
    assert handle.report().sparse_calls == 1


def the_call_is_sparse_and_the_text_exact(ran):
    assert ran.attention.report().sparse_calls == 1
    oracle.assert_matches(ran.out[:, :, :32], oracle.attention(ran.q[:, :, :32], ran.k, ran.v)[0])


def rain_fusion_attends_the_masks_blocks(ran):
    allowed = oracle.token_mask(ran.block_mask, (128, 128), 1280, 1280)
    oracle.assert_matches(ran.out, oracle.attention(ran.q, ran.k, ran.v, allowed)[0])


def rope_keeps_the_norms_unit_size(ran):
    torch.testing.assert_close(ran.q.square().mean(dim=(2, 3)), torch.ones(2, 77))


def the_weights_have_8_bits(ran):
    layer, stock = (pipe.transformer.blocks[0].ffn.net[2] for pipe in (ran.pipe, small_wan()))
    assert layer.weight.element_size() == 1
    assert oracle.error(layer.dequantize(), stock.weight.detach()) < 2**-4  # FP8 has three bits of mantissa.


def every_step_ran(ran):
    assert ran.handle.config.strict
    assert ran.handle.report().computed_steps == tuple(range(STEPS))


def the_demo_draws_a_red_shape(ran):
    red, green, blue = ran.result.frames.astype(int).transpose(3, 0, 1, 2)
    assert (red - green.clip(blue) > 100).sum(axis=(1, 2)).min() > 100


CHECKS = {
    "README 1": turbo_halves_the_passes_and_is_removed,
    "first-video 1": turbo_halves_the_passes_and_is_removed,
    "caching 1": the_later_patch_computes_a_third,
    "decoding 1": the_decode_is_all_but_exact,
    "methods 1": the_mask_is_sparse_and_the_orders_are_permutations,
    "methods 2": the_generator_gets_its_option,
    "mindie-sd 1": dense_is_exact_and_so_is_the_text,
    "models 1": the_family_is_sparse,
    "models 2": the_call_is_sparse_and_the_text_exact,
    "operators 1": rain_fusion_attends_the_masks_blocks,
    "operators 2": rope_keeps_the_norms_unit_size,
    "quantization 1": the_weights_have_8_bits,
    "serving 1": every_step_ran,
    "session 1": the_demo_draws_a_red_shape,
}


@pytest.mark.parametrize("name", sorted(SAMPLES | CHECKS))
def test_sample(name, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # It would outlast the test.
    variables = {"pipe": small_wan()}
    with mock.patch.dict(FAMILIES), mock.patch.dict(OPTION_READERS), mock.patch.dict(METHODS):
        exec(SAMPLES[name], variables)
        CHECKS[name](SimpleNamespace(**variables))
