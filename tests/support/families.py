"""A tiny stock pipeline for every model family, with the layout that its self-attention should have."""

from typing import NamedTuple

import diffusers as d
import torch
from PIL import Image

from mindsd_kit.patching.versions import has_diffusers
from tests.support import pipelines
from tests.support.pipelines import TEXT_LEN, WIDTH, Job

VIDEO, IMAGE, REAL_TEXT = (3, 6, 10), (1, 10, 14), 7
# Before 0.37, Qwen-Image masks no padding, and fails on a prompt that has some.
_QWEN_TEXT = REAL_TEXT if has_diffusers("0.37") else TEXT_LEN
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_ROPE = (4, 6, 6)
_LTX_VAE = {
    **dict.fromkeys(["block_out_channels", "decoder_block_out_channels"], (8,) * 4),
    **dict.fromkeys(["layers_per_block", "decoder_layers_per_block"], (1,) * 5),
}


class Expected(NamedTuple):
    grids: list  # of the first layer
    before: int = 0  # other tokens in front of them
    after: int = 0
    padding: int = 0  # masked keys
    layers: int = 2


def _absent(*numbers, **parts):
    names = [f"{part}{number}" for number in ("", *numbers) for part in ("tokenizer", "text_encoder")]
    return {**dict.fromkeys(["vae", *names]), "scheduler": d.FlowMatchEulerDiscreteScheduler(), **parts}


def _text():
    return torch.randn(1, TEXT_LEN, WIDTH)


def _mask(real=REAL_TEXT):
    return (torch.arange(TEXT_LEN) < real).long()[None]


def _pixels(grid, space=16, time=4):
    frames = {"num_frames": (grid[0] - 1) * time + 1} if grid[0] > 1 else {}
    return {"height": grid[1] * space, "width": grid[2] * space, **frames}


def _noise(*leading, grid, patch=2):
    return torch.randn(1, *leading, grid[1] * patch, grid[2] * patch)


def _picture(height, width):
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())


def _wan_job(pipe, frames=VIDEO[0], **arguments):
    latents = _noise(4, frames, grid=VIDEO)
    return Job(pipe, **_pixels(VIDEO), latents=latents, prompt_embeds=_text(), guidance_scale=1.0, **arguments)


def wan(**options):
    return _wan_job(pipelines.wan(**options).pipe), Expected([VIDEO], layers=3)


def wan_i2v():
    job = _wan_job(pipelines.complete_wan(image_to_video=True), image=_picture(96, 160))
    return job, Expected([VIDEO], layers=3)


def wan_vace():
    model = d.WanVACETransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, text_dim=WIDTH, freq_dim=16, ffn_dim=32, num_layers=2,
        vace_layers=[0], vace_in_channels=72,
    )  # fmt: skip
    pipe = d.WanVACEPipeline(**_absent(vae=pipelines.complete_wan().vae), transformer=model)
    job = _wan_job(pipe, VIDEO[0] + 1, reference_images=[_picture(96, 160)])
    return job, Expected([(VIDEO[0] + 1, *VIDEO[1:])], layers=3)


def hunyuan_video():
    model = d.HunyuanVideoTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, num_layers=1, num_single_layers=1, num_refiner_layers=1,
        text_embed_dim=WIDTH, pooled_projection_dim=WIDTH, rope_axes_dim=_ROPE,
    )  # fmt: skip
    text = {"prompt_embeds": _text(), "pooled_prompt_embeds": _text()[:, 0], "prompt_attention_mask": _mask()}
    pipe = d.HunyuanVideoPipeline(**_absent("_2"), transformer=model)
    job = Job(pipe, **_pixels(VIDEO), latents=_noise(4, VIDEO[0], grid=VIDEO), **text)
    return job, Expected([VIDEO], after=TEXT_LEN, padding=TEXT_LEN - REAL_TEXT)


def hunyuan_video_15():
    model = d.HunyuanVideo15Transformer3DModel(
        **_HEADS, in_channels=9, out_channels=4, num_layers=2, num_refiner_layers=1, text_embed_dim=WIDTH,
        text_embed_2_dim=WIDTH, image_embed_dim=8, rope_axes_dim=_ROPE, task_type="t2v",
    )  # fmt: skip
    vae = d.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(16,) * 5, layers_per_block=1)
    guider = d.ClassifierFreeGuidance(guidance_scale=1.0)
    pipe = d.HunyuanVideo15Pipeline(**_absent("_2", vae=vae), transformer=model, guider=guider)
    pipe.vision_num_semantic_tokens = 5
    text = {"prompt_embeds": _text(), "prompt_embeds_mask": _mask()}
    text.update(prompt_embeds_2=_text(), prompt_embeds_mask_2=_mask())
    job = Job(pipe, **_pixels(VIDEO), latents=_noise(4, VIDEO[0], grid=VIDEO, patch=1), **text)
    return job, Expected([VIDEO], after=2 * TEXT_LEN + 5, padding=2 * (TEXT_LEN - REAL_TEXT) + 5)


def cogvideox(frames_per_patch=None):
    frames = VIDEO[0] * (frames_per_patch or 1)
    size = _pixels((frames, *VIDEO[1:]))
    model = d.CogVideoXTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, num_layers=2, time_embed_dim=16, text_embed_dim=WIDTH,
        max_text_seq_length=TEXT_LEN, sample_height=12, sample_width=20, sample_frames=size["num_frames"],
        use_rotary_positional_embeddings=True, patch_size_t=frames_per_patch,
    )  # fmt: skip
    scheduler = d.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    pipe = d.CogVideoXPipeline(**_absent(scheduler=scheduler), transformer=model)
    job = Job(pipe, **size, latents=_noise(frames, 4, grid=VIDEO), prompt_embeds=_text(), guidance_scale=1.0)
    return job, Expected([VIDEO], before=TEXT_LEN)


def ltx(pipeline_class=d.LTXPipeline):
    model = d.LTXVideoTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, num_layers=2, cross_attention_dim=32, caption_channels=WIDTH
    )
    vae = d.AutoencoderKLLTXVideo(latent_channels=4, **_LTX_VAE) if pipeline_class is d.LTXConditionPipeline else None
    pipe = pipeline_class(**_absent(vae=vae), transformer=model)
    text = {"prompt_embeds": _text(), "prompt_attention_mask": _mask(), "guidance_scale": 1.0}
    latents = _noise(4, VIDEO[0], grid=VIDEO, patch=1)
    job = Job(pipe, **_pixels(VIDEO, 32, 8), latents=latents, **text)
    job.pack = pipe._pack_latents if pipeline_class is d.LTXPipeline else None
    return job, Expected([VIDEO])


def mochi():
    model = d.MochiTransformer3DModel(
        **_HEADS, num_layers=2, pooled_projection_dim=16, in_channels=4, text_embed_dim=WIDTH, time_embed_dim=8,
        max_sequence_length=TEXT_LEN,
    )  # fmt: skip
    torch.nn.init.normal_(model.pos_frequencies)
    pipe = d.MochiPipeline(
        **_absent(scheduler=d.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)), transformer=model
    )
    text = {"prompt_embeds": _text(), "prompt_attention_mask": _mask().bool(), "guidance_scale": 1.0}
    job = Job(pipe, **_pixels(VIDEO, time=6), latents=_noise(4, VIDEO[0], grid=VIDEO), **text)
    return job, Expected([VIDEO], after=REAL_TEXT)


def _packed_job(pipe, **arguments):
    job = Job(pipe, latents=_noise(4, grid=IMAGE), prompt_embeds=_text(), **arguments)
    job.pack = lambda latents: pipe._pack_latents(latents, *latents.shape)
    return job


def flux():
    job = _packed_job(pipelines.flux().pipe, **_pixels(IMAGE), pooled_prompt_embeds=_text()[:, 0])
    return job, Expected([IMAGE], before=TEXT_LEN, layers=3)


def flux_kontext():
    pipe = pipelines.complete_flux(d.FluxKontextPipeline)
    edit = {"image": _picture(8, 12), "max_area": 20 * 28, "_auto_resize": False}
    job = _packed_job(pipe, **_pixels(IMAGE, 2), **edit, pooled_prompt_embeds=_text()[:, 0])
    return job, Expected([IMAGE, (1, 4, 6)], before=TEXT_LEN, layers=3)


def flux_2():
    model = d.Flux2Transformer2DModel(
        **_HEADS, in_channels=16, num_layers=1, num_single_layers=1, joint_attention_dim=WIDTH,
        timestep_guidance_channels=16, axes_dims_rope=(4, 4, 4, 4),
    )  # fmt: skip
    vae = d.AutoencoderKLFlux2(block_out_channels=(4,) * 4, layers_per_block=1, latent_channels=4, norm_num_groups=1)
    pipe = d.Flux2Pipeline(**_absent(vae=vae), transformer=model)
    latents = _noise(16, grid=IMAGE, patch=1)
    job = Job(
        pipe, **_pixels(IMAGE), latents=latents, prompt_embeds=_text(), image=[_picture(64, 96), _picture(80, 64)]
    )
    return job, Expected([IMAGE, (1, 4, 6), (1, 5, 4)], before=TEXT_LEN)


def _qwen_transformer():
    return d.QwenImageTransformer2DModel(
        **_HEADS, in_channels=16, out_channels=4, num_layers=2, joint_attention_dim=WIDTH, axes_dims_rope=_ROPE
    )


def qwen_image():
    pipe = d.QwenImagePipeline(**_absent(), transformer=_qwen_transformer())
    job = _packed_job(pipe, **_pixels(IMAGE), prompt_embeds_mask=_mask(_QWEN_TEXT), true_cfg_scale=1.0)
    return job, Expected([IMAGE], before=TEXT_LEN, padding=TEXT_LEN - _QWEN_TEXT)


def qwen_image_edit():
    """The pipeline enlarges every input to a megapixel, which the test lowers."""
    vae = d.AutoencoderKLQwenImage(
        base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    pipe = d.QwenImageEditPipeline(**_absent(vae=vae), processor=None, transformer=_qwen_transformer())
    text = {"prompt_embeds_mask": _mask(_QWEN_TEXT), "true_cfg_scale": 1.0}
    job = _packed_job(pipe, **_pixels(IMAGE), **text, image=_picture(64, 96))
    return job, Expected([IMAGE, (1, 4, 6)], before=TEXT_LEN, padding=TEXT_LEN - _QWEN_TEXT)


def sd3():
    model = d.SD3Transformer2DModel(
        **_HEADS, in_channels=4, out_channels=4, num_layers=2, joint_attention_dim=WIDTH, caption_projection_dim=32,
        pooled_projection_dim=WIDTH, pos_embed_max_size=16, dual_attention_layers=(0,), qk_norm="rms_norm",
    )  # fmt: skip
    pipe = d.StableDiffusion3Pipeline(**_absent("_2", "_3"), transformer=model)
    text = {"prompt_embeds": _text(), "pooled_prompt_embeds": _text()[:, 0], "guidance_scale": 1.0}
    return Job(pipe, **_pixels(IMAGE), latents=_noise(4, grid=IMAGE), **text), Expected(
        [IMAGE], after=TEXT_LEN, layers=3
    )


def z_image():
    model = d.ZImageTransformer2DModel(
        in_channels=4, dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=WIDTH,
        axes_dims=list(_ROPE), axes_lens=[64, 32, 32],
    )  # fmt: skip
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    pipe = d.ZImagePipeline(**_absent(), transformer=model)
    job = Job(pipe, **_pixels(IMAGE), latents=_noise(4, grid=IMAGE), prompt_embeds=[_text()[0]], guidance_scale=0.0)
    return job, Expected([IMAGE], after=160 - 140)  # The picture is filled up to a multiple of 32.


def pixart():
    model = d.PixArtTransformer2DModel(
        **_HEADS, num_layers=2, cross_attention_dim=32, caption_channels=WIDTH, sample_size=32
    )
    pipe = d.PixArtAlphaPipeline(**_absent(scheduler=d.DPMSolverMultistepScheduler()), transformer=model)
    text = {"prompt_embeds": _text(), "prompt_attention_mask": _mask(), "negative_prompt": None, "guidance_scale": 1.0}
    job = Job(pipe, **_pixels(IMAGE), latents=_noise(4, grid=IMAGE), use_resolution_binning=False, **text)
    return job, Expected([IMAGE])


def _unet(**options):
    return d.UNet2DConditionModel(
        block_out_channels=(16, 16), layers_per_block=1, norm_num_groups=2, cross_attention_dim=WIDTH,
        attention_head_dim=2, sample_size=16, down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), **options,
    )  # fmt: skip


def _unet_job(pipe, **arguments):
    grid = (1, 11, 15)  # odd, so that halving rounds up
    latents = _noise(4, grid=grid, patch=1)
    job = Job(pipe, **_pixels(grid, 8), latents=latents, prompt_embeds=_text(), guidance_scale=1.0, **arguments)
    return job, Expected([grid], layers=4)


def sd():
    parts = _absent(scheduler=d.DDIMScheduler(steps_offset=1, clip_sample=False), safety_checker=None)
    return _unet_job(d.StableDiffusionPipeline(**parts, unet=_unet(), feature_extractor=None))


def sdxl():
    unet = _unet(addition_embed_type="text_time", addition_time_embed_dim=4, projection_class_embeddings_input_dim=56)
    pipe = d.StableDiffusionXLPipeline(**_absent("_2", scheduler=d.EulerDiscreteScheduler()), unet=unet)
    return _unet_job(pipe, pooled_prompt_embeds=_text()[:, 0])


BUILDERS = {
    **{builder.__name__: builder for builder in (wan, wan_i2v, wan_vace, hunyuan_video, hunyuan_video_15, cogvideox)},
    **{builder.__name__: builder for builder in (ltx, mochi, flux, flux_kontext, flux_2, qwen_image, qwen_image_edit)},
    **{builder.__name__: builder for builder in (sd3, z_image, pixart, sd, sdxl)},
    "wan_two_experts": lambda: wan(experts=2),
    "wan_ti2v": lambda: wan(expand_timesteps=True),
    "cogvideox_15": lambda: cogvideox(frames_per_patch=2),
    "ltx_condition": lambda: ltx(d.LTXConditionPipeline),
}


def build(name):
    torch.manual_seed(0)
    job, expected = BUILDERS[name]()
    for part in job.pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return job, expected
