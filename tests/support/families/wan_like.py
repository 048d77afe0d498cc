"""Wan, and the models that are built on it."""

import diffusers as d
import torch

from tests.support import pipelines
from tests.support.families.common import (
    HEADS,
    VIDEO,
    Expected,
    absent,
    noise,
    picture,
    pixels,
    prompt,
)
from tests.support.pipelines import WIDTH, Job

_SIZES = {**HEADS, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2}


def _wan_job(pipe, frames=VIDEO[0], **arguments):
    latents = noise(4, frames, grid=VIDEO)
    return Job(pipe, **pixels(VIDEO), latents=latents, prompt_embeds=prompt(), guidance_scale=1.0, **arguments)


def wan(**options):
    return _wan_job(pipelines.wan(**options).pipe), Expected([VIDEO], layers=3)


def wan_i2v():
    job = _wan_job(pipelines.complete_wan(image_to_video=True), image=picture(96, 160))
    return job, Expected([VIDEO], layers=3, conditioning=(0,))


def wan_vace():
    model = d.WanVACETransformer3DModel(**_SIZES, in_channels=4, vace_layers=[0], vace_in_channels=72)
    pipe = d.WanVACEPipeline(**absent(vae=pipelines.complete_wan().vae), transformer=model)
    job = _wan_job(pipe, VIDEO[0] + 1, reference_images=[picture(96, 160)])
    return job, Expected([(VIDEO[0] + 1, *VIDEO[1:])], layers=3, conditioning=(0,))


def _with_picture(pipeline_class, model, **parts):
    """The picture's embedding is for cross-attention, which these tiny models lack."""
    parts = absent(vae=pipelines.complete_wan().vae, scheduler=pipelines.wan_scheduler(), **parts)
    pipe = pipeline_class(**parts, transformer=model)
    pipe.encode_image = lambda *_: torch.zeros(1, 0, 8)
    return pipe


def wan_animate():
    model = d.WanAnimateTransformer3DModel(
        **_SIZES, in_channels=12, latent_channels=4, image_dim=8, motion_encoder_channel_sizes={"4": 4, "8": 4},
        motion_encoder_size=8, motion_style_dim=8, motion_dim=4, motion_encoder_dim=8, face_encoder_hidden_dim=8,
        face_encoder_num_heads=2, inject_face_latents_blocks=2,
    )  # fmt: skip
    pipe = _with_picture(d.WanAnimatePipeline, model, image_encoder=None, image_processor=None)
    videos = {"pose_video": [picture(96, 160)] * 9, "face_video": [picture(8, 8)] * 9}
    job = _wan_job(pipe, VIDEO[0] + 1, image=picture(96, 160), **videos)
    job.arguments["segment_frame_length"] = job.arguments.pop("num_frames")
    return job, Expected([(VIDEO[0] + 1, *VIDEO[1:])], conditioning=(0,))


def chrono_edit():
    model = d.ChronoEditTransformer3DModel(**_SIZES, in_channels=12, image_dim=8)
    pipe = _with_picture(d.ChronoEditPipeline, model, image_encoder=None, image_processor=None)
    grid = (2, *VIDEO[1:])  # the picture, and its edit
    return _wan_job(pipe, 2, image=picture(96, 160)), Expected([grid], conditioning=(0,))


def skyreels():
    model = d.SkyReelsV2Transformer3DModel(**_SIZES, in_channels=4)
    pipe = d.SkyReelsV2Pipeline(**absent(scheduler=pipelines.wan_scheduler()), transformer=model)
    return _wan_job(pipe), Expected([VIDEO])


def skyreels_forcing():
    model = d.SkyReelsV2Transformer3DModel(**_SIZES, in_channels=4)
    pipe = _with_picture(d.SkyReelsV2DiffusionForcingImageToVideoPipeline, model)
    job = _wan_job(pipe, image=picture(96, 160), base_num_frames=9)
    return job, Expected([VIDEO], conditioning=(0,))
