"""Shared by the tests of the step caches."""

import contextlib

import diffusers
import torch

from tests.support import families, pipelines

ALWAYS = {"method": "first_block", "threshold": 1e6}
REPLAY = {"method": "replay", "budget": 0.5}
STEPS, COMPUTED = 12, (0, 2, 4, 6, 8, 11)


def small(**options):
    """Wan with guidance in two passes, on 24 tokens."""
    job = pipelines.wan(**options)
    size = {"num_frames": 5, "height": 48, "width": 64, "latents": torch.randn(1, 4, 2, 6, 8)}
    job.arguments.update(size, num_inference_steps=STEPS, guidance_scale=3.0)
    return job


def flux_with_controlnet():
    job, _ = families.build("flux")
    controlnet = diffusers.FluxControlNetModel(
        **{key: value for key, value in job.model.config.items() if key[0] != "_" and key != "out_channels"}
    )
    for parameter in controlnet.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=4, norm_num_groups=1, shift_factor=0.0)
    job.pipe = diffusers.FluxControlNetPipeline(**{**job.pipe.components, "vae": vae}, controlnet=controlnet.eval())
    job.pipe.set_progress_bar_config(disable=True)
    size = {key: job.arguments[key] // 8 for key in ("height", "width")}
    job.arguments.update(size, control_image=torch.rand(1, 3, *size.values()), num_inference_steps=STEPS)
    return job


@contextlib.contextmanager
def block_runs(pipe):
    """The step of each pass that reaches the last block."""
    steps = []
    with pipe.transformer.blocks[-1].register_forward_hook(lambda *_: steps.append(pipe.scheduler.step_index or 0)):
        yield steps
