import diffusers
import pytest
import torch
from PIL import Image

from mindsd_kit import patch
from tests.support import pipelines

SCHEDULE = {"dense_first_steps": "50%", "dense_last_steps": 1}


def calls(handle):
    report = handle.report()
    dense = report.dense_calls
    return dense.get("dense_first_steps", 0) // 3, report.sparse_calls // 3, dense.get("dense_last_steps", 0) // 3


@pytest.mark.parametrize(("steps", "expected"), [(1, (1, 0, 0)), (2, (1, 0, 1)), (5, (3, 1, 1))])
def test_schedule(job, steps, expected):
    handle = patch(job.pipe, SCHEDULE)
    job(num_inference_steps=steps)
    assert calls(handle) == expected


@pytest.mark.parametrize("options", [{}, {"expand_timesteps": True}, {"experts": 2}])
def test_guidance_makes_two_calls_in_one_step(options):
    job = pipelines.wan(**options)
    handle = patch(job.pipe, SCHEDULE)
    job(guidance_scale=4.0)
    assert calls(handle) == (4, 2, 2)


def test_state_resets_after_other_sizes_an_interrupt_and_a_new_scheduler(job):
    handle = patch(job.pipe, SCHEDULE)
    first, report = job(), handle.report()

    def interrupt_a_sparse_call(*_):
        if handle.report().sparse_calls:
            raise KeyboardInterrupt

    job(height=320, width=336, num_inference_steps=3)
    block = (getattr(job.pipe.transformer, "blocks", None) or job.pipe.transformer.transformer_blocks)[0]
    attention = getattr(block, "attn1", None) or block.attn
    with attention.to_out[0].register_forward_hook(interrupt_a_sparse_call), pytest.raises(KeyboardInterrupt):
        job()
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


def test_a_model_driven_by_another_scheduler_does_not_use_a_stale_step():
    job, other = pipelines.wan(), pipelines.wan()
    handle = patch(job.pipe, SCHEDULE)
    job()
    other.pipe.transformer = job.pipe.transformer
    other()
    assert calls(handle) == (0, 4, 0)
    assert "step schedules are off" in handle.report().notes[0]
