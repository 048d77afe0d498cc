import json
import math

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from skimage.metrics import peak_signal_noise_ratio

from mindsd_kit import MindsdError, compare, patch, tune
from mindsd_kit.evaluate.fidelity import ssim
from mindsd_kit.evaluate.runner import Runner
from tests.support import pipelines
from tests.support.demo_clips import LAYERS, SMALL, SPARSE, demo

CACHED = {**SPARSE, "sparsity": 0.4, "cache": {"threshold": 0.5}}
FLUX_CALL = {"prompt": "a cat", "height": 48, "width": 32, "num_inference_steps": 2, "max_sequence_length": 8}


def clip(pipe, seed=0):
    return pipe(**SMALL, generator=torch.Generator().manual_seed(seed)).frames


def flux():
    pipe = pipelines.complete_flux()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def test_the_figures_are_those_of_two_plain_runs():
    pipe = demo()
    result = compare(pipe, {**SPARSE, "dense_first_steps": 1, "dense_first_layers": 1}, **SMALL, seed=5)
    dense = clip(pipe, 5)
    with patch(pipe, result.report.config) as handle:
        patched = clip(pipe, 5)
    assert np.array_equal(result.dense, dense)
    assert np.array_equal(result.patched, patched)
    assert result.report == handle.report()
    assert result.psnr == pytest.approx(peak_signal_noise_ratio(dense, patched, data_range=1))
    assert result.ssim == ssim(patched, dense)
    errors = ((dense - patched) ** 2).mean(axis=(0, 2, 3, 4))
    assert result.worst_frame == (0, errors.argmax(), pytest.approx(-10 * math.log10(errors.max())))
    cells = result.to_dict()["by_layer_and_step"]
    assert [(cell["step"], cell["layer"]) for cell in cells] == [(s, n) for s in (1, 2) for n in range(1, LAYERS)]
    assert all(cell["error"] > 0 for cell in cells)


def test_warm_up_and_decoding_are_kept_apart(monkeypatch):
    """On a clock that only the pipeline's own parts advance."""
    pipe, now, kernel = flux(), [0.0], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(Runner, "clock", lambda _: now[0])

    def advance(seconds):
        now[0] += seconds

    def slow_kernel(query, key, value, **_):
        advance(2)
        return kernel(*(x.transpose(1, 2) for x in (query, key, value))).transpose(1, 2)

    pipe.transformer.proj_out.register_forward_hook(lambda *_: advance(1000 if now[0] < 1000 else 4))
    pipe.vae.decoder.register_forward_hook(lambda *_: advance(7))
    for block in (*pipe.transformer.transformer_blocks, *pipe.transformer.single_transformer_blocks):
        block.attn.processor._attention_backend = "_native_math"
    monkeypatch.setitem(_AttentionBackendRegistry._backends, "_native_math", slow_kernel)

    result = compare(pipe, SPARSE, **FLUX_CALL)
    dense = 2 * (4 + 2 * pipelines.FLUX_LAYERS)
    assert (result.dense_seconds.denoising, result.dense_seconds.total) == (dense, dense + 7)
    assert (result.speed_up, result.total_speed_up) == (dense / 8, (dense + 7) / 15)
    assert result.attention_share == 0.6
    assert result.warm_up_seconds > 1000


def test_a_generator_and_latents_give_both_sides_the_same_noise():
    pipe, generators = flux(), [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    latents = torch.randn(2, 24 * 16, 16)
    kept, states, global_state = latents.clone(), [g.get_state() for g in generators], torch.get_rng_state()

    def disturb(_pipe, _step, _timestep, values):
        return {"latents": values["latents"] + torch.randn_like(values["latents"])}

    def write_to_latents(_model, _args, inputs):
        inputs["hidden_states"].mul_(0.9)

    pipe.transformer.register_forward_pre_hook(write_to_latents, with_kwargs=True)
    call = {**FLUX_CALL, "num_images_per_prompt": 2, "generator": generators, "callback_on_step_end": disturb}
    for noise in ({}, {"latents": latents}):
        result = compare(pipe, {"method": "dense"}, **call, **noise)
        assert result.psnr == math.inf
        assert result.dense.shape == (2, 1, 48, 32, 3)
    assert torch.equal(latents, kept)
    assert all(torch.equal(g.get_state(), state) for g, state in zip(generators, states, strict=True))
    assert torch.equal(torch.get_rng_state(), global_state)


def test_identical_results_give_valid_json_and_a_page(tmp_path):
    result = compare(demo(), {"method": "dense"}, **SMALL)
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (data["identical"], data["psnr"], data["attention_error"]) == (True, None, None)
    assert "identical" in str(result)
    result.save(tmp_path / "page.html")
    assert (
        "Attention was computed in full throughout, because of: method: dense" in (tmp_path / "page.html").read_text()
    )


@pytest.mark.parametrize("make", [pytest.param(demo, marks=pytest.mark.full), flux])
def test_every_output_type_gives_the_same_pixels(make):
    pipe, call = make(), SMALL if make is demo else FLUX_CALL
    as_np, as_pt, as_pil = (compare(pipe, SPARSE, **call, output_type=kind).patched for kind in ("np", "pt", "pil"))
    assert np.array_equal(as_np, as_pt)
    assert np.array_equal((as_np * 255).round(), (as_pil * 255).round())


# Passes 0 to 2 are dense, 3 to 8 are patched, 9 to 11 measure attention's share, and the rest are dense.
@pytest.mark.parametrize(
    ("earlier", "failing_pass"),
    [
        (None, 7),
        (CACHED, None),
        (CACHED, 10),
        pytest.param(None, None, marks=pytest.mark.full),
        *(pytest.param(CACHED, n, marks=pytest.mark.full) for n in (1, 4, 13)),
    ],
)
def test_the_pipeline_is_left_as_it_was(earlier, failing_pass):
    pipe = demo()
    dense = clip(pipe)
    handle = earlier and patch(pipe, earlier)
    before, report = clip(pipe), handle and handle.report()
    attributes, passes = set(vars(pipe.transformer)), iter(range(100))

    def interrupt(*_):
        if next(passes) == failing_pass:
            raise KeyboardInterrupt

    with pipe.transformer.blocks[0].attn1.to_q.register_forward_hook(interrupt):
        if failing_pass is None:
            assert np.array_equal(compare(pipe, SPARSE, **SMALL).dense, dense)
        else:
            with pytest.raises(KeyboardInterrupt):
                compare(pipe, SPARSE, **SMALL)
    assert set(vars(pipe.transformer)) == attributes
    assert pipe._progress_bar_config == {"disable": True}
    assert (handle and handle.report()) == report
    assert np.array_equal(clip(pipe), before)
    if handle:
        handle.remove()
        assert np.array_equal(clip(pipe), dense)


def test_a_modular_pipeline_gives_what_the_plain_one_gives():
    plain, modular = flux(), diffusers.FluxAutoBlocks().init_pipeline()
    modular.update_components(**{name: part for name, part in plain.components.items() if name in modular.components})
    call = {**FLUX_CALL, "height": 32, "guidance_scale": 3.5}
    result = compare(modular, {**SPARSE, "dense_first_steps": 1}, **call)
    assert result.report.sparse_calls == result.report.dense_calls["dense_first_steps"] == pipelines.FLUX_LAYERS
    assert np.allclose(
        result.dense, plain(**call, generator=torch.Generator().manual_seed(0), output_type="np")[0], atol=1e-5
    )
    tuned = tune(modular, [call], budget=8, config=SPARSE)
    assert tuned.to_dict()["trials"][0]["psnr"] == compare(modular, SPARSE, **call).psnr < math.inf


def test_two_experts_are_told_apart():
    pipe = pipelines.complete_wan()
    pipe.register_modules(transformer_2=pipelines.wan_transformer())
    pipe.register_to_config(boundary_ratio=0.8)
    pipe.set_progress_bar_config(disable=True)
    result = compare(
        pipe, SPARSE, prompt="a cat", height=32, width=32, num_frames=5, num_inference_steps=3, max_sequence_length=8
    )
    assert {cell["model"] for cell in result.to_dict()["by_layer_and_step"]} == {"transformer", "transformer_2"}
    assert result.attention_share is not None


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_compiled_model(in_place):
    expected, pipe = compare(demo(), SPARSE, **SMALL), demo()
    torch.compiler.reset()
    if in_place:
        pipe.transformer.compile(backend="eager", fullgraph=True)
    else:
        pipe.transformer = torch.compile(pipe.transformer, backend="eager", fullgraph=True)
    result = compare(pipe, SPARSE, **SMALL)
    assert result.psnr == pytest.approx(expected.psnr, abs=1e-3)
    assert result.attention_error == pytest.approx(expected.attention_error, abs=1e-5)
    assert result.attention_share is not None


@pytest.mark.parametrize(
    ("config", "call", "message"),
    [
        (SPARSE, {"num_frame": 2}, "did you mean 'num_frames'"),
        (SPARSE, {"output_type": "latent"}, "no pixels"),
        (SPARSE, {"seed": 1, "generator": torch.Generator()}, "pass one of them"),
        (SPARSE, {"seed": -1}, "seed=-1"),
        (SPARSE, {"seed": 1.5}, "seed=1.5"),
        ({"ulysses": 2}, {}, "one process"),
        ({"guidance_parallel": True}, {}, "one process"),
        ([], {}, "from 1 to 8"),
        (["fast", "fast"], {}, "given twice"),
    ],
)
def test_bad_input_is_refused(config, call, message):
    with pytest.raises(MindsdError, match=message):
        compare(demo(), config, **call)


def test_a_bare_model_and_a_broken_one_are_refused():
    pipe = demo()
    with pytest.raises(MindsdError, match="whole diffusers pipeline"):
        compare(pipe.transformer)
    pipe.transformer.proj_out.bias.data[0] = math.nan
    with pytest.raises(MindsdError, match="not finite"):
        compare(pipe, {"method": "dense"}, **SMALL)
