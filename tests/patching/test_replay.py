"""The replay cache in stock pipelines, mostly with a model that is linear in the step: there, replay must be exact."""

import sys

import diffusers as d
import pytest
import torch
from diffusers.modular_pipelines.wan.denoise import WanDenoiseStep

from mindsd_kit import MindsdError, patch
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.fidelity import psnr
from tests.support import families, pipelines
from tests.support.caching import COMPUTED, REPLAY, STEPS, block_runs, flux_with_controlnet, small


def make_linear(job):
    """The model then returns a pattern that depends on the prompt, and grows with the step."""
    pipe = job.pipe

    def forward(hidden_states, timestep, encoder_hidden_states, **_):
        step = int((pipe.scheduler.timesteps - timestep.max()).abs().argmin())
        pattern = torch.arange(hidden_states[0, :4].numel()).view_as(hidden_states[0, :4])
        prompt = encoder_hidden_states[:, 0, 0].reshape(-1, *[1] * pattern.ndim)
        return ((pattern * prompt).cos() + 0.2 * step * (2 * pattern + prompt).sin(),)

    for model in filter(None, (job.model, getattr(pipe, "transformer_2", None))):
        model.forward = forward
    return job


def cogvideox(scheduler, **arguments):
    job, _ = families.build("cogvideox")
    job.pipe.scheduler = scheduler
    negative = -job.arguments["prompt_embeds"]
    job.arguments.update(arguments, num_inference_steps=STEPS, guidance_scale=3.0, negative_prompt_embeds=negative)
    return job


def wan(scheduler):
    job = small()
    job.pipe.scheduler = scheduler
    return job


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


def image_to_video():
    job, _ = families.build("wan_i2v")
    negative = -job.arguments["prompt_embeds"]
    job.arguments.update(num_inference_steps=STEPS, guidance_scale=3.0, negative_prompt_embeds=negative)
    return job


def inpainting():
    pipe, mask = pipelines.complete_flux(d.FluxInpaintPipeline), torch.ones(1, 1, 8, 8)
    mask[..., :4] = 0
    pictures = {"image": torch.rand(1, 3, 8, 8), "mask_image": mask, "height": 8, "width": 8, "strength": 1.0}
    return pipelines.Job(pipe, **pictures, prompt="a cat", max_sequence_length=8, num_inference_steps=STEPS)


def gap_errors(job, **arguments):
    """The error of the result, and the largest one that a callback sees inside a gap."""
    runs = [[], []]
    for seen, cache in zip(runs, (None, REPLAY), strict=True):
        handle = patch(job.pipe, "dense", cache=cache)
        job(**arguments, callback_on_step_end=lambda *state, seen=seen: seen.append(state[-1]["latents"]) or {})
    errors = list(map(error, runs[1], runs[0]))
    return errors[-1], max(errors), handle.report()


_RENEWING = d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
SAMPLERS = {
    "euler": lambda: wan(d.FlowMatchEulerDiscreteScheduler(shift=3.0)),
    "unipc": lambda: wan(pipelines.wan_scheduler()),
    "dpm_solver": lambda: wan(d.DPMSolverMultistepScheduler(**_FLOW, solver_order=3)),
    "unipc_from_an_image": image_to_video,
    "unipc_with_a_timestep_for_each_token": lambda: small(expand_timesteps=True),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_replay_is_exact_where_interpolation_is(name):
    with torch.inference_mode(name == "unipc"):
        final, inside, report = gap_errors(make_linear(SAMPLERS[name]()))
    assert final < 1e-5 < 1e-3 < inside
    assert (report.computed_steps, report.notes) == (COMPUTED, ())


@pytest.mark.parametrize("scheduler", [d.CogVideoXDDIMScheduler, d.CogVideoXDPMScheduler])
def test_cogvideox_with_its_dynamic_guidance_is_closer_than_with_fewer_steps(scheduler):
    job = cogvideox(scheduler(prediction_type="v_prediction", clip_sample=False), use_dynamic_cfg=True)
    fewer = error(job(num_inference_steps=len(COMPUTED)), job())
    final, _, report = gap_errors(job)
    assert final < fewer / 2
    assert (report.computed_steps, report.notes) == (COMPUTED, ())


def test_a_modular_pipeline_is_replayed():
    job = make_linear(small())
    denoise = WanDenoiseStep()
    pipe = denoise.init_pipeline()
    pipe.update_components(transformer=job.model, scheduler=job.pipe.scheduler)
    inputs = {key: job.arguments[key] for key in ("latents", "prompt_embeds", "negative_prompt_embeds")}

    def generate():
        pipe.scheduler.set_timesteps(STEPS)
        schedule = {"timesteps": pipe.scheduler.timesteps, "num_inference_steps": STEPS}
        return pipe(**inputs, **schedule, dtype=torch.float32, output="latents")

    expected = generate()
    handle = patch(pipe, "dense", cache=REPLAY)
    assert error(generate(), expected) < 1e-5
    assert handle.report().computed_steps == COMPUTED


def test_inpainting_is_replayed_inside_its_mask():
    job = inpainting()

    def forward(hidden_states, timestep, **_):
        step = int((job.pipe.scheduler.timesteps - 1000 * timestep.max()).abs().argmin())
        return (step * torch.arange(hidden_states.numel()).view_as(hidden_states).sin(),)

    job.model.forward = forward
    final, inside, report = gap_errors(job)
    assert final < 1e-5 < 1e-3 < inside
    assert ["changed between steps" in note for note in report.notes] == [True]
    assert report.cache_psnr is not None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_callbacks_edits_are_kept(in_place):
    def halve(pipe, step, timestep, tensors):
        latents = tensors["latents"] if in_place else tensors["latents"].clone()
        latents[..., :2] *= 0.5
        return {"latents": latents}

    job = make_linear(wan(d.FlowMatchEulerDiscreteScheduler()))
    expected = job(callback_on_step_end=halve)
    handle = patch(job.pipe, "dense", cache=REPLAY, strict=True)
    result = job(callback_on_step_end=halve)
    assert error(result[..., 2:], expected[..., 2:]) < 1e-5
    assert error(result[..., :2], expected[..., :2]) < 1e-2
    assert ["changed between steps" in note for note in handle.report().notes] == [True]


def test_what_a_callback_sets_on_the_scheduler_stays():
    def mark(pipe, step, timestep, tensors):
        pipe.scheduler.marks = [*getattr(pipe.scheduler, "marks", ()), step]
        return {}

    job = small()
    patch(job.pipe, "dense", cache=REPLAY)
    job(callback_on_step_end=mark)
    assert job.pipe.scheduler.marks == list(range(STEPS))


def test_a_step_with_another_lora_strength_is_computed():
    def weaken(pipe, step, timestep, tensors):
        pipe.transformer.set_adapters("default", 1.0 if step < 4 else 0.2)
        return {}

    job = small()
    job.model.add_adapter(pytest.importorskip("peft").LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    handle = patch(job.pipe, "dense", cache=REPLAY)
    job(callback_on_step_end=weaken)
    assert 5 in handle.report().computed_steps
    assert ["an adapter's strength changed" in note for note in handle.report().notes] == [True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(dtype):
    job = small()
    handle = patch(job.pipe, "dense", cache=REPLAY)
    expected = job()
    job.pipe.to(dtype)
    result = job()
    assert (handle.report().computed_steps, handle.report().notes) == (COMPUTED, ())
    assert error(result, expected) < max(4 * torch.finfo(dtype).eps, 1e-4)


def test_a_second_expert_starts_afresh_within_the_budget():
    job = small(experts=2)
    expected, switch = job(), int((job.pipe.scheduler.timesteps >= 800).sum())
    uncached_half = job(num_inference_steps=STEPS // 2)
    handle = patch(job.pipe, "dense", cache=REPLAY)
    assert error(job(), expected) < error(uncached_half, expected)
    report = handle.report()
    assert (switch in report.computed_steps, len(report.computed_steps), report.notes) == (True, STEPS // 2, ())


@pytest.mark.parametrize("name", ["prompt_embeds", "negative_prompt_embeds"])
@pytest.mark.parametrize("changes", [range(STEPS), [5], [6], [3, 4, 9]], ids=str)
def test_a_step_with_another_prompt_is_computed(name, changes):
    def swap(pipe, step, timestep, tensors):
        return {name: -tensors[name]} if step + 1 in changes else {}

    job = make_linear(wan(d.FlowMatchEulerDiscreteScheduler()))
    job.arguments.update(callback_on_step_end=swap, callback_on_step_end_tensor_inputs=[name])
    expected = job()
    handle = patch(job.pipe, "dense", cache=REPLAY, dense_first_steps=2)
    result, report = job(), handle.report()
    assert error(result, expected) < 1e-5
    assert set(changes) <= set(report.computed_steps)
    assert report.passes_run == 2 * len(report.computed_steps)
    assert ["encoder_hidden_states changed" in note for note in report.notes] == [True]


def test_a_prompt_that_drifts_is_still_cached():
    def drift(pipe, step, timestep, tensors):
        return {"prompt_embeds": tensors["prompt_embeds"].lerp(-job.arguments["prompt_embeds"].flip(1), 0.02)}

    job = small()
    handle = patch(job.pipe, "dense", cache=REPLAY)
    job(callback_on_step_end=drift, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    assert (handle.report().computed_steps, handle.report().notes) == (COMPUTED, ())


def test_batched_guidance_may_stop():
    job, _ = families.build("z_image")
    negative = [-each[:5] for each in job.arguments["prompt_embeds"]]
    job.arguments.update(num_inference_steps=20, negative_prompt_embeds=negative, guidance_scale=4, cfg_truncation=0.5)
    expected = job()
    handle = patch(job.pipe, "turbo")
    assert error(job(), expected) < 0.06
    assert len(handle.report().cached_steps) >= 8


def test_a_controlnet_that_acts_on_some_steps_keeps_its_effect():
    job = flux_with_controlnet()
    window = {"control_guidance_start": 0.25, "control_guidance_end": 0.35}  # step 3 alone
    expected, without = job(**window), job(controlnet_conditioning_scale=0.0)
    handle = patch(job.pipe, "dense", cache=REPLAY)
    assert (job(**window) - expected).norm() < 0.3 * (expected - without).norm()
    assert {3, 4} <= set(handle.report().computed_steps)
    job()
    assert handle.report().computed_steps == COMPUTED


@pytest.mark.parametrize(
    ("guider", "limit"),
    [("ClassifierFreeGuidance", 1e-5), ("ClassifierFreeZeroStarGuidance", 3e-3)],  # Only the first is linear.
)
def test_a_guider_that_stops_is_followed(guider, limit):
    job, _ = families.build("hunyuan_video_15")
    job.pipe.guider = getattr(d, guider)(guidance_scale=4.0, stop=0.55)
    for name in [name for name in job.arguments if name.startswith("prompt_embeds")]:
        job.arguments[f"negative_{name}"] = job.arguments[name] if "mask" in name else -job.arguments[name]
    job.arguments["num_inference_steps"] = 20
    make_linear(job)
    expected = job()
    handle = patch(job.pipe, "dense", cache=REPLAY)
    assert error(job(), expected) < limit
    assert 11 in handle.report().computed_steps
    assert len(handle.report().cached_steps) >= 8


def test_a_skipped_step_does_not_enter_the_model():
    job, entered = small(), []
    job.model.register_forward_pre_hook(lambda *_: entered.append(job.pipe.scheduler.step_index or 0))
    handle = patch(job.pipe, "dense", cache=REPLAY)
    job()
    report = handle.report()
    assert entered == sorted(2 * COMPUTED)
    assert str(report).startswith("12 of 24 passes ran; 50% of all attention was computed; the cache's estimated PSNR")
    assert report.to_dict()["cache_psnr"] == report.cache_psnr > 20


@pytest.mark.parametrize("scheduler", [d.FlowMatchLCMScheduler(), _RENEWING], ids=["lcm", "stochastic"])
def test_a_preset_leaves_a_sampler_that_renews_its_noise_alone(scheduler):
    job = wan(scheduler)
    handle = patch(job.pipe, "turbo", strict=True)
    job()
    assert (handle.report().cached_steps, handle.report().cache_psnr) == ((), None)
    assert any("not cached" in note and "renews its noise" in note for note in handle.report().notes)
    handle = patch(job.pipe, "dense", cache=REPLAY)
    job()
    assert handle.report().computed_steps == COMPUTED
    assert any("renews its noise" in note for note in handle.report().notes)


def test_a_cast_between_steps_is_no_edit():
    job = small()
    handle = patch(job.pipe, "dense", cache=REPLAY)
    job(callback_on_step_end=lambda *state: {"latents": state[-1]["latents"].bfloat16().float()})
    assert handle.report().notes == ()


@pytest.mark.parametrize("on", [range(5), range(5, STEPS), range(0, STEPS, 3)])
def test_guidance_may_come_and_go(on):
    def switch(pipe, step, timestep, tensors):
        pipe._guidance_scale = 3.0 if step + 1 in on else 1.0
        return {}

    job = small()
    handle = patch(job.pipe, "dense", cache=REPLAY)
    with block_runs(job.pipe) as steps:
        assert job(callback_on_step_end=switch).isfinite().all()
    assert handle.report().computed_steps == tuple(dict.fromkeys(steps))
    assert {step for step in range(2, STEPS) if (step in on) != (step - 1 in on)} <= set(steps)
    assert len(handle.report().cached_steps) >= (4 if on.step == 1 else 0)


def test_a_bare_model_needs_its_steps():
    job = small()
    handle = patch(job.model, "dense", cache=REPLAY, strict=True)
    latents, text = job.arguments["latents"], job.arguments["prompt_embeds"]
    with torch.no_grad():
        with pytest.raises(MindsdError, match="step is not known"):
            job.model(latents, torch.tensor([999.0]), text)
        for step in range(STEPS):
            handle.set_step(step, STEPS)
            latents = latents - job.model(latents, torch.tensor([999.0 - step]), text).sample / STEPS
    assert type(latents) is torch.Tensor
    assert handle.report().computed_steps == COMPUTED
    assert any("without replay" in note for note in handle.report().notes)


@pytest.mark.skipif(not hasattr(d, "LTXI2VLongMultiPromptPipeline"), reason="needs a newer diffusers")
def test_windows_of_unequal_length_are_each_cached():
    base, _ = families.build("ltx")
    pipe = d.LTXI2VLongMultiPromptPipeline(**base.pipe.components)
    pipe.set_progress_bar_config(disable=True)
    text = base.arguments["prompt_embeds"], base.arguments["prompt_attention_mask"]
    pipe.encode_prompt = lambda **_: (*text, *text)
    handle = patch(pipe, "dense", cache=REPLAY)
    latents = pipe(prompt="x", height=64, width=64, num_frames=161, num_inference_steps=13, output_type="latent")[0]
    assert latents.isfinite().all()
    assert (len(handle.report().computed_steps), len(handle.report().cached_steps)) == (3 * 6, 3 * 6)


def test_a_short_schedule_is_left_alone():
    job = small()
    expected = job(num_inference_steps=4)
    handle = patch(job.pipe, "turbo")
    assert torch.equal(job(num_inference_steps=4), expected)
    assert any("needs 10 steps" in note for note in handle.report().notes)


def test_a_short_sequence_is_pointed_to_turbo_which_gains_and_does_not_warn(caplog):
    job = small()
    patch(job.pipe, "balanced")
    job()
    assert ['patch(pipe, "turbo")' in message for message in caplog.messages] == [True]
    caplog.clear()
    handle = patch(job.pipe, "turbo")
    job()
    report = handle.report()
    assert (report.computed_steps, caplog.messages) == (COMPUTED, [])
    assert sorted(report.computed_steps + report.cached_steps) == list(range(STEPS))
    assert report.dense_calls == {"min_tokens": 2 * len(job.model.blocks) * len(COMPUTED)}
    assert "6 (1, 3, 5, 7, 9-10)" in str(report)


def test_a_budget_never_reads_from_the_device(monkeypatch):
    job, readers = small(), set()
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):

        def read(x, inner=getattr(torch.Tensor, name)):  # noqa: B008
            if (caller := sys._getframe(1)).f_code.co_name != "__torch_function__":  # which only passes a call on
                readers.add(caller.f_globals["__name__"])
            return inner(x)

        monkeypatch.setattr(torch.Tensor, name, read)
    patch(job.pipe, "dense", cache=REPLAY)
    job()
    assert readers
    assert not [name for name in readers if "cache" in name or "block_stack" in name]


@pytest.mark.full
def test_on_the_demo_model_both_gates_stay_close_and_the_estimate_is_near():
    pipe = load_demo_pipeline()
    pipe.set_progress_bar_config(disable=True)

    def generate():
        return pipe(num_frames=1, num_inference_steps=30, generator=torch.Generator().manual_seed(0)).frames

    dense, counts = generate(), []
    for threshold in (0.05, 0.15):
        handle = patch(pipe, "dense", cache={"method": "replay", "threshold": threshold})
        assert psnr(generate(), dense) > 30
        counts.append(len(handle.report().computed_steps))
    assert 30 > counts[0] > counts[1]
    handle = patch(pipe, "dense", cache={"budget": 0.4})
    assert (true := psnr(generate(), dense)) > 40
    assert handle.report().cache_psnr == pytest.approx(true, abs=6)
