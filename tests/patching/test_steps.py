import diffusers
import pytest
import torch
from PIL import Image

from mindsd_kit import patch
from tests.support import families, pipelines

SCHEDULE = {"dense_first_steps": "50%", "dense_last_steps": 1}


def calls(handle, layers=3):
    report = handle.report()
    dense = report.dense_calls
    return (
        dense.get("dense_first_steps", 0) // layers,
        report.sparse_calls // layers,
        dense.get("dense_last_steps", 0) // layers,
    )


@pytest.mark.parametrize(("steps", "expected"), [(1, (1, 0, 0)), (2, (1, 0, 1)), (5, (3, 1, 1))])
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_schedule(job, steps, expected):
    handle = patch(job.pipe, SCHEDULE)
    job(num_inference_steps=steps)
    assert calls(handle) == expected


@pytest.mark.parametrize("options", [{}, {"expand_timesteps": True}, {"experts": 2}])
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_guidance_makes_two_calls_in_one_step(options):
    job = pipelines.wan(**options)
    handle = patch(job.pipe, SCHEDULE)
    job(guidance_scale=4.0)
    assert calls(handle) == (4, 2, 2)


@pytest.mark.parametrize("cache", [None, {"threshold": 0.05}])
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_state_resets_after_other_sizes_an_interrupt_and_a_new_scheduler(job, cache):
    handle = patch(job.pipe, SCHEDULE, cache=cache)
    first, report = job(), handle.report()

    def interrupt_a_sparse_call(*_):
        if handle.report().sparse_calls:
            raise KeyboardInterrupt

    job(height=320, width=336, num_inference_steps=3)
    block = (getattr(job.pipe.transformer, "blocks", None) or job.pipe.transformer.transformer_blocks)[0]
    attention = getattr(block, "attn1", None) or block.attn
    with attention.to_out[0].register_forward_hook(interrupt_a_sparse_call), pytest.raises(KeyboardInterrupt):
        job(height=528, width=544)
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch.equal(job(), first)
    job.pipe.scheduler = type(job.pipe.scheduler).from_config(job.pipe.scheduler.config)
    assert torch.equal(job(), first)
    assert handle.report() == report


def test_image_to_image_counts_the_steps_that_run():
    pipe = pipelines.complete_flux(diffusers.FluxImg2ImgPipeline)
    handle = patch(pipe, SCHEDULE, min_tokens=0)
    pipe("a cat", image=Image.new("RGB", (16, 16)), height=16, width=16, num_inference_steps=8, strength=0.5)
    assert calls(handle) == (2, 1, 1)


@pytest.mark.parametrize("steps", [n if n in (1, 5) else pytest.param(n, marks=pytest.mark.full) for n in range(1, 9)])
@pytest.mark.parametrize("scheduler", ["DDIM", "PNDM", "HeunDiscrete", "DPMSolverMultistep"])
def test_other_schedulers(scheduler, steps):
    job, _ = families.build("sd")
    options = {"skip_prk_steps": True} if scheduler == "PNDM" else {}
    job.pipe.scheduler = getattr(diffusers, f"{scheduler}Scheduler")(**options)
    handle, steps_seen = patch(job.pipe, {"dense_first_steps": "25%"}), []
    job.model.register_forward_hook(lambda *_: steps_seen.append(handle._engine.step))
    job(num_inference_steps=steps)
    assert sorted(set(steps_seen)) == [(step, steps) for step in range(steps)]
    assert steps_seen == sorted(steps_seen)
    assert scheduler != "HeunDiscrete" or steps_seen[::2] == sorted(set(steps_seen))


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("flux", {"sigmas": [1.0, 0.99, 0.98, 0.5, 0.1], "num_inference_steps": None}, (3, 1, 1)),
        ("flux", {"num_inference_steps": ...}, (14, 13, 1)),
        ("sdxl", {"num_inference_steps": 10, "denoising_end": 0.6}, (3, 2, 1)),
    ],
)
def test_custom_sigmas_a_default_count_and_an_early_end(name, changes, expected):
    job, facts = families.build(name)
    job.arguments = {key: value for key, value in {**job.arguments, **changes}.items() if value is not ...}
    handle = patch(job.pipe, SCHEDULE, min_tokens=0)
    job()
    assert calls(handle, facts.layers) == expected


def test_bare_model_in_a_loop():
    model = pipelines.wan_transformer()
    handle = patch(model, SCHEDULE, min_tokens=0)

    def forward(timestep):
        model(torch.randn(1, 4, 2, 8, 8), torch.tensor([timestep]), torch.randn(1, 3, pipelines.WIDTH))

    for timestep in (900, 500, 900, 500):
        forward(timestep)
    assert calls(handle) == (0, 2, 0)
    assert "step schedules are off" in handle.report().notes[0]
    for step in (0, 1, 0, 1, 2, 3):
        handle.set_step(step, 4)
        forward(500)
    assert calls(handle) == (2, 1, 1)
    assert not handle.report().notes


def test_a_pipeline_refuses_set_step(job):
    with pytest.raises(ValueError, match="bare diffusion model"):
        patch(job.pipe).set_step(0, 4)


@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_a_model_driven_by_another_scheduler_does_not_use_a_stale_step():
    job, other = pipelines.wan(), pipelines.wan()
    handle = patch(job.pipe, SCHEDULE)
    job()
    other.pipe.transformer = job.pipe.transformer
    other()
    assert calls(handle) == (2, 1, 1)
    with torch.no_grad():
        for timestep in (900, 700, 500, 300):
            job.model(torch.randn(1, 4, 5, 32, 32), torch.tensor([timestep]), torch.randn(1, 3, pipelines.WIDTH))
    assert calls(handle) == (0, 4, 0)
    assert "step schedules are off" in handle.report().notes[0]


@pytest.mark.parametrize("share", [0, 0.55])
def test_the_first_step_is_found_where_every_token_is_conditioned(share):
    job, _ = families.build("wan_ti2v")
    job.pipe.scheduler.set_begin_index = lambda _: None  # as in the image-to-video pipeline
    handle, call = patch(job.pipe, "dense"), type(job.model).__call__

    class Conditioned(type(job.model)):
        def __call__(self, timestep, **others):
            return call(self, timestep=share * timestep, **others)

    job.model.__class__ = Conditioned
    job()
    assert handle.report().computed_steps == (0, 1, 2, 3)
