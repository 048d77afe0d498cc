"""`decode: fast` and the decode in chunks, against diffusers' own decode."""

import copy

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from mindsd_kit import MindsdError, SparseAttention, load_config, patch, unpatch
from mindsd_kit.meta_memory import peak_of
from mindsd_kit.vae import decode_in_chunks, fast, limit_memory, require_tiling, tiles, trials
from tests.support import families, vaes
from tests.support.vaes import psnr

EXACT = 100  # dB; float32's rounding


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", vaes.BUILDERS)
def test_it_equals_the_stock_decode_in_float64(name):
    stock, vae = vaes.build(name, torch.float64), vaes.build(name)
    decoder = vaes.fast(vae)
    for frames, samples in ((1, 2), (5, 1)):
        result = vae.decode(*vaes.inputs(name, frames, 3, 2, samples)).sample
        assert psnr(result, stock.decode(*vaes.inputs(name, frames, 3, 2, samples, torch.float64)).sample) > EXACT
    assert decoder.note == "the VAE decoded in float32, without tiles"


@pytest.mark.parametrize(("name", "frames", "count"), [("wan_22", 3, 3), ("cogvideox", 5, 2), ("ltx", 2, 1)])
def test_chunks_of_a_stock_vae_are_its_result_bit_for_bit(name, frames, count):
    vae, inputs = vaes.build(name), vaes.inputs(name, frames, 2, 2)
    parts = list(decode_in_chunks(vae, *inputs, return_dict=False))
    assert len(parts) == count
    assert torch.equal(torch.cat(parts, dim=2), vae.decode(*inputs).sample)


@pytest.mark.parametrize(("name", "most"), [("qwen_image", 0.45), ("hunyuan", 0.35), ("cogvideox", 0.5), ("kl", 0.95)])
def test_an_image_takes_less_arithmetic(name, most):
    def count():
        with FlopCounterMode(display=False) as counter:
            vae.decode(*vaes.inputs(name, 1, 8, 8))
        return counter.get_total_flops()

    vae = vaes.build(name)
    stock = count()
    vaes.fast(vae)
    assert count() < most * stock


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 2), st.integers(1, 40), st.integers(1, 40), st.floats(0, 1.2))
def test_tiles_fit_and_their_weights_add_up_to_one(samples, rows, columns, share):
    z = torch.randn(samples, 2, 3, rows, columns)
    tiling = tiles.choose(samples, rows, columns, 2, share)

    def enlarged(tile, _):
        return iter(tile.repeat_interleave(2, -1).repeat_interleave(2, -2).split(2, dim=2))

    torch.testing.assert_close(
        torch.cat(list(tiles.decode(enlarged, z, tiling)), 2), torch.cat(list(enlarged(z, 0)), 2)
    )
    size = tiling.tile[0] * tiling.tile[1] * tiling.tile[2]
    assert size <= share * samples * rows * columns or (tiling.tile[0] == 1 and max(tiling.tile) <= 6)
    assert share < 1 or tiling.number == 1


def test_the_largest_tiles_are_chosen():
    assert tiles.choose(1, 90, 160, 8, 0.6).tile == (1, 90, 84)
    assert tiles.choose(2, 90, 160, 8, 0.6).tile == (1, 90, 160)


def test_it_tiles_only_to_stay_within_the_memory():
    vae = vaes.build("wan").to("meta")
    vae.enable_tiling()
    decoder, z = vaes.fast(vae), torch.empty(1, 4, 2, 90, 160, device="meta")
    whole = peak_of(lambda: vae.decode(z))
    assert "without tiles" in decoder.note
    limit_memory(vae, whole * 3 // 4)
    vae.decode(z)  # counts the peak once
    assert peak_of(lambda: vae.decode(z)) <= whole * 3 // 4
    assert " tiles of " in decoder.note


def test_the_tiling_flags_are_honoured():
    vae, inputs = vaes.build("kl"), vaes.inputs("kl", 1, 24, 24)
    vae.tile_latent_min_size, vae.tile_sample_min_size = 16, 16 * vae.decode(*inputs).sample.shape[-1] // 24
    untiled, tiled = vae.decode(*inputs).sample, vae.tiled_decode(*inputs).sample
    decoder = vaes.fast(vae)
    limit_memory(vae, 1000)
    require_tiling(vae, False)
    assert psnr(vae.decode(*inputs).sample, untiled) > EXACT > psnr(tiled, untiled)
    require_tiling(vae, True)
    assert torch.equal(vae.decode(*inputs).sample, tiled)
    assert "its own tiles were asked for" in decoder.note


def test_an_accelerator_gets_no_tensor_past_32_bit_indices(monkeypatch):
    monkeypatch.setattr(fast, "_WIDE_INDICES", ())
    vae = vaes.build("hunyuan_15").to("meta")
    decoder = vaes.fast(vae)
    vae.decode(torch.empty(1, 4, 2, 2000, 2000, device="meta"))  # 8 channels of 5 frames of 8,000 × 8,000
    assert " tiles of " in decoder.note


def test_samples_are_decoded_apart_when_the_memory_runs_out(monkeypatch):
    vae, inputs = vaes.build("ltx"), vaes.inputs("ltx", 2, samples=2)
    expected, run = vae.decode(*inputs).sample, trials.run

    def only_one(working, z, *more):
        if len(z) > 1 and not z.is_meta:
            raise torch.OutOfMemoryError
        return run(working, z, *more)

    monkeypatch.setattr(trials, "run", only_one)
    vaes.fast(vae)
    assert psnr(vae.decode(*inputs).sample, expected) > EXACT


class TestHalfPrecision:
    @pytest.fixture(autouse=True)
    def _as_on_an_accelerator(self, monkeypatch):
        monkeypatch.setitem(trials.HALF_TYPES, "cpu", trials.HALF_TYPES["cuda"])

    def decode(self, vae, z):
        expected, decoder = vae.decode(z).sample, vaes.fast(vae)
        result = vae.decode(z).sample
        assert result.dtype == vae.dtype == torch.float32
        return psnr(result, expected), decoder.note

    def test_it_is_used_where_it_is_good_enough(self):
        quality, note = self.decode(vaes.build("wan"), *vaes.inputs("wan", 3))
        assert 45 < quality < EXACT
        assert "in float16 (" in note

    @pytest.mark.parametrize(("contrast", "said"), [(1, "in bfloat16 ("), (30, "stayed under 45 dB")])
    def test_where_float16_overflows(self, contrast, said):
        vae = vaes.build("kl")
        vae.post_quant_conv.weight *= 1e6
        vae.decoder.conv_in.weight /= 1e6
        vae.decoder.conv_out.weight *= contrast
        quality, note = self.decode(vae, *vaes.inputs("kl", 1, 8, 8))
        assert quality > 45
        assert said in note

    def test_frames_that_overflow_later_are_decoded_again(self):
        (z,) = vaes.inputs("wan", 4)
        z[:, :, 2] *= 1e6
        quality, note = self.decode(vaes.build("wan"), z)
        assert quality > 45
        assert "because float16 overflowed" in note


@pytest.mark.parametrize(
    "name", ["wan_22", *(pytest.param(name, marks=pytest.mark.full) for name in vaes.BUILDERS if name != "wan_22")]
)
def test_channels_last_gives_the_same_frames(name, monkeypatch):
    vae, inputs = vaes.build(name), vaes.inputs(name, 3, 2, 3)
    expected, decoder = vae.decode(*inputs).sample, vaes.fast(vae)
    named = {"temb": inputs[1]} if name == "ltx" else {}
    assert trials.is_channels_last_faster(vae, inputs[0], named, torch.float32) in (True, False)
    monkeypatch.setattr(fast.FastDecoder, "_is_channels_last", lambda *_: True)
    assert psnr(vae.decode(*inputs).sample, expected) > EXACT
    assert "channels-last" in decoder.note


def test_a_vae_with_hooks_or_gradients_decodes_as_stock():
    vae, (z,) = vaes.build("kl"), vaes.inputs("kl", 1)
    expected, decoder = vae.decode(z).sample, vaes.fast(vae)
    with torch.enable_grad():
        assert vae.decode(z.clone().requires_grad_()).sample.requires_grad
    vae.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert torch.equal(vae.decode(z).sample, expected)
    assert "as stock, because its " in decoder.note


def wan_job():
    job, _ = families.build("wan")
    job.pipe.vae = diffusers.AutoencoderKLWan(
        base_dim=2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    ).eval()
    job.arguments |= {"output_type": "pt", "num_inference_steps": 1, "height": 16, "width": 32, "num_frames": 5}
    return job


def test_a_patch_sets_it_and_unpatch_restores_the_vae():
    job = wan_job()
    vae, expected = job.pipe.vae, job()
    before = {module: (type(module), set(vars(module))) for module in vae.modules()}
    handle = patch(job.pipe, "dense", decode="fast")
    job.pipe.enable_model_cpu_offload(device="cpu")
    assert EXACT < psnr(job(), expected) < float("inf")
    assert "the VAE decoded in float32, without tiles" in handle.report().notes
    assert psnr(copy.deepcopy(vae).decode(z := torch.randn(1, 4, 1, 2, 2)).sample, vae.decode(z).sample) > EXACT
    job.pipe.remove_all_hooks()
    unpatch(job.pipe)
    assert {module: (type(module), set(vars(module)) - {"forward"}) for module in vae.modules()} == before
    assert torch.equal(job(), expected)


def test_an_unknown_vae_decodes_as_stock_with_a_note():
    job = wan_job()
    job.pipe.vae.__class__ = type("MyVae", (diffusers.AutoencoderKLWan,), {"__module__": __name__})
    expected, handle = job(), patch(job.pipe, "dense", decode="fast")
    assert torch.equal(job(), expected)
    assert any("does not know MyVae" in note for note in handle.report().notes)


def test_the_key():
    presets = ("turbo", "quality", "balanced", "fast", "rainfusion", "dense")
    assert [load_config(name).decode for name in presets] == ["fast", *["stock"] * 5]
    with pytest.raises(MindsdError, match=r"decode.*stock, fast"):
        load_config(decode="quick")
    with pytest.raises(MindsdError, match="has no VAE"):
        patch(families.build("wan")[0].model, decode="fast")
    with pytest.raises(MindsdError, match="has no VAE"):
        SparseAttention(decode="fast")
