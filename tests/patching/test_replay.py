"""The replay cache, mostly on models whose residual is linear in the step: there, replay must be exact."""

import sys

import diffusers as d
import pytest
import torch
from diffusers.modular_pipelines.wan.denoise import WanDenoiseStep

from mindsd_kit import MindsdError, patch
from mindsd_kit.cache.replay import Replay
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.fidelity import psnr
from tests.support import families, pipelines
from tests.support.caching import COMPUTED, REPLAY, STEPS, block_runs, small


def make_linear(job):
    """Each block then adds a pattern that depends on the prompt, and grows with the step."""
    pipe, now = job.pipe, {}

    def note_step(model, args, kwargs):
        timestep = kwargs["timestep"] if "timestep" in kwargs else args[1]
        now["step"] = int((pipe.scheduler.timesteps - timestep.max()).abs().argmin())

    def block(hidden_states, encoder_hidden_states, *_, **__):
        pattern = torch.arange(hidden_states[0].numel()).view_as(hidden_states[0])
        prompt = encoder_hidden_states[:, :1, :1]
        picture = hidden_states + pattern.cos() + 0.2 * now["step"] * (pattern + prompt).sin()
        return picture if hasattr(job.model, "blocks") else (picture, encoder_hidden_states)

    job.model.register_forward_pre_hook(note_step, with_kwargs=True)
    for each in getattr(job.model, "blocks", None) or job.model.transformer_blocks:
        each.forward = block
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


def without_replay(monkeypatch):
    monkeypatch.setattr(Replay, "watch", lambda self, output, *_: output)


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


_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
SAMPLERS = {
    "euler": lambda: wan(d.FlowMatchEulerDiscreteScheduler(shift=3.0)),
    "unipc": lambda: wan(pipelines.wan_scheduler()),
    "dpm_solver": lambda: wan(d.DPMSolverMultistepScheduler(**_FLOW, solver_order=3)),
    "ddim": lambda: cogvideox(d.DDIMScheduler(clip_sample=False, prediction_type="v_prediction")),
    "ddim_with_changing_guidance": lambda: cogvideox(d.CogVideoXDDIMScheduler(), use_dynamic_cfg=True),
    "unipc_from_an_image": image_to_video,
    "unipc_with_a_timestep_for_each_token": lambda: small(expand_timesteps=True),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_replay_is_exact_where_interpolation_is(name, monkeypatch):
    job = make_linear(SAMPLERS[name]())
    expected = job()
    handle = patch(job.pipe, "dense", cache=REPLAY)
    with torch.inference_mode(name == "unipc"):
        assert error(job(), expected) < 1e-5
    assert (handle.report().computed_steps, handle.report().notes) == (COMPUTED, ())
    without_replay(monkeypatch)
    assert error(job(), expected) > 1e-3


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


def _scale(pipe, step, timestep, tensors):
    return {"latents": tensors["latents"] * 1.001}


def _scale_in_place(pipe, step, timestep, tensors):
    tensors["latents"][..., :2] *= 0.5
    return {}


@pytest.mark.parametrize(
    ("make", "arguments", "reason"),
    [
        (lambda: cogvideox(d.DDIMScheduler()), {"eta": 1.0}, "draws noise"),
        (lambda: cogvideox(d.CogVideoXDPMScheduler()), {}, "draws noise"),
        (lambda: wan(d.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)), {}, "draws noise"),
        (inpainting, {}, "changed between steps"),
        (small, {"callback_on_step_end": _scale}, "changed between steps"),
        (small, {"callback_on_step_end": _scale_in_place}, "changed between steps"),
    ],
)
def test_what_cannot_be_replayed_is_predicted_and_says_so(make, arguments, reason, monkeypatch):
    job = make()
    handle = patch(job.pipe, "dense", cache=REPLAY, strict=True)
    torch.manual_seed(0)
    result, report = job(**arguments), handle.report()
    assert report.computed_steps == COMPUTED
    assert [reason in note for note in report.notes if "without replay" in note] == [True]
    without_replay(monkeypatch)
    torch.manual_seed(0)
    assert torch.equal(result, job(**arguments))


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
    assert len(handle.report().cached_steps) >= 4


def test_a_second_order_sampler_counts_whole_steps():
    job = cogvideox(d.HeunDiscreteScheduler())
    handle = patch(job.pipe, "dense", cache=REPLAY)
    assert job().isfinite().all()
    assert (handle.report().computed_steps, handle.report().notes) == (COMPUTED, ())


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


def test_on_the_demo_model_both_gates_stay_close_and_replay_helps(monkeypatch):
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
    patch(pipe, "dense", cache={"budget": 0.4})
    replayed = psnr(generate(), dense)
    without_replay(monkeypatch)
    assert replayed > max(35, psnr(generate(), dense))
