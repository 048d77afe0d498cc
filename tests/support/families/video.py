"""The other video models."""

import inspect

import diffusers as d
import torch

from tests.support import pipelines
from tests.support.families.common import (
    HEADS,
    REAL_TEXT,
    ROPE,
    VIDEO,
    Expected,
    ModularJob,
    absent,
    modular,
    noise,
    picture,
    pixels,
    prompt,
    prompt_mask,
)
from tests.support.pipelines import TEXT_LEN, WIDTH, Job

_LTX_VAE = {
    **dict.fromkeys(["block_out_channels", "decoder_block_out_channels"], (8,) * 4),
    **dict.fromkeys(["layers_per_block", "decoder_layers_per_block"], (1,) * 5),
}


def hunyuan_video():
    model = d.HunyuanVideoTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, num_layers=1, num_single_layers=1, num_refiner_layers=1,
        text_embed_dim=WIDTH, pooled_projection_dim=WIDTH, rope_axes_dim=ROPE,
    )  # fmt: skip
    text = {"prompt_embeds": prompt(), "pooled_prompt_embeds": prompt()[:, 0], "prompt_attention_mask": prompt_mask()}
    pipe = d.HunyuanVideoPipeline(**absent("_2"), transformer=model)
    job = Job(pipe, **pixels(VIDEO), latents=noise(4, VIDEO[0], grid=VIDEO), **text)
    return job, Expected([VIDEO], after=TEXT_LEN, padding=TEXT_LEN - REAL_TEXT)


def hunyuan_video_15():
    model = d.HunyuanVideo15Transformer3DModel(
        **HEADS, in_channels=9, out_channels=4, num_layers=2, num_refiner_layers=1, text_embed_dim=WIDTH,
        text_embed_2_dim=WIDTH, image_embed_dim=8, rope_axes_dim=ROPE, task_type="t2v",
    )  # fmt: skip
    vae = d.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(16,) * 5, layers_per_block=1)
    guider = d.ClassifierFreeGuidance(guidance_scale=1.0)
    pipe = d.HunyuanVideo15Pipeline(**absent("_2", vae=vae), transformer=model, guider=guider)
    pipe.vision_num_semantic_tokens = 5
    text = {"prompt_embeds": prompt(), "prompt_embeds_mask": prompt_mask()}
    text.update(prompt_embeds_2=prompt(), prompt_embeds_mask_2=prompt_mask())
    job = Job(pipe, **pixels(VIDEO), latents=noise(4, VIDEO[0], grid=VIDEO, patch=1), **text)
    return job, Expected([VIDEO], after=2 * TEXT_LEN + 5, padding=2 * (TEXT_LEN - REAL_TEXT) + 5)


def cogvideox(frames_per_patch=None):
    frames = VIDEO[0] * (frames_per_patch or 1)
    size = pixels((frames, *VIDEO[1:]))
    model = d.CogVideoXTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, num_layers=2, time_embed_dim=16, text_embed_dim=WIDTH,
        max_text_seq_length=TEXT_LEN, sample_height=12, sample_width=20, sample_frames=size["num_frames"],
        use_rotary_positional_embeddings=True, patch_size_t=frames_per_patch,
    )  # fmt: skip
    scheduler = d.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    pipe = d.CogVideoXPipeline(**absent(scheduler=scheduler), transformer=model)
    job = Job(pipe, **size, latents=noise(frames, 4, grid=VIDEO), prompt_embeds=prompt(), guidance_scale=1.0)
    return job, Expected([VIDEO], before=TEXT_LEN)


def ltx(pipeline_class=d.LTXPipeline):
    model = d.LTXVideoTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, num_layers=2, cross_attention_dim=32, caption_channels=WIDTH
    )
    vae = d.AutoencoderKLLTXVideo(latent_channels=4, **_LTX_VAE) if pipeline_class is d.LTXConditionPipeline else None
    pipe = pipeline_class(**absent(vae=vae), transformer=model)
    text = {"prompt_embeds": prompt(), "prompt_attention_mask": prompt_mask(), "guidance_scale": 1.0}
    latents = noise(4, VIDEO[0], grid=VIDEO, patch=1)
    job = Job(pipe, **pixels(VIDEO, 32, 8), latents=latents, **text)
    job.pack = pipe._pack_latents if pipeline_class is d.LTXPipeline else None
    return job, Expected([VIDEO])


def mochi():
    model = d.MochiTransformer3DModel(
        **HEADS, num_layers=2, pooled_projection_dim=16, in_channels=4, text_embed_dim=WIDTH, time_embed_dim=8,
        max_sequence_length=TEXT_LEN,
    )  # fmt: skip
    torch.nn.init.normal_(model.pos_frequencies)
    pipe = d.MochiPipeline(**absent(scheduler=d.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)), transformer=model)
    text = {"prompt_embeds": prompt(), "prompt_attention_mask": prompt_mask().bool(), "guidance_scale": 1.0}
    job = Job(pipe, **pixels(VIDEO, time=6), latents=noise(4, VIDEO[0], grid=VIDEO), **text)
    return job, Expected([VIDEO], after=REAL_TEXT)


class _FramePackJob(Job):
    """Its pipeline takes no latents, and returns a list."""

    def __call__(self, **changes):
        arguments = {**self.arguments, **changes}
        latents = arguments.pop("latents")
        self.pipe.prepare_latents = lambda *_, **__: latents
        return self.pipe(**arguments, generator=torch.Generator().manual_seed(1))[0][-1]


def framepack():
    model = d.HunyuanVideoFramepackTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, num_layers=1, num_single_layers=1, num_refiner_layers=1,
        text_embed_dim=WIDTH, pooled_projection_dim=WIDTH, rope_axes_dim=ROPE, has_image_proj=True, image_proj_dim=8,
        has_clean_x_embedder=True,
    )  # fmt: skip
    vae = d.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=1
    )
    parts = absent("_2", vae=vae, image_encoder=None, feature_extractor=None)
    pipe = d.HunyuanVideoFramepackPipeline(**parts, transformer=model)
    pipe.encode_image = lambda *_, **__: torch.ones(1, 5, 8)
    text = {"prompt_embeds": prompt(), "pooled_prompt_embeds": prompt()[:, 0], "prompt_attention_mask": prompt_mask()}
    clip = {"latents": noise(4, VIDEO[0], grid=VIDEO), "latent_window_size": VIDEO[0], "image": picture(96, 160)}
    history = 4 * 2 * 3 + 3 * 5 + 2 * 6 * 10  # 16 frames at a quarter of each side, two at half, and two in full
    return _FramePackJob(pipe, **pixels(VIDEO), **clip, **text), Expected([VIDEO], after=5 + REAL_TEXT, history=history)


class _Connectors(torch.nn.Module):
    """Stands in for the text encoder's last layers."""

    device, dtype = torch.device("cpu"), torch.float32

    def forward(self, text, mask, **_):
        return text, text, mask


def ltx_2(pipeline="LTX2Pipeline"):
    model = d.LTX2VideoTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, num_layers=2, cross_attention_dim=32, caption_channels=WIDTH,
        audio_in_channels=4, audio_out_channels=4, audio_num_attention_heads=2, audio_attention_head_dim=8,
        audio_cross_attention_dim=16, perturbed_attn=True,
    )  # fmt: skip
    vae = d.AutoencoderKLLTX2Video(
        latent_channels=4, block_out_channels=(8, 16, 32, 64), decoder_block_out_channels=(8, 16, 32),
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32, temporal_compression_ratio=8,
    )  # fmt: skip
    audio_vae = d.AutoencoderKLLTX2Audio(base_channels=4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8)
    audio_vae.latents_std.fill_(1)
    parts = absent(vae=vae, audio_vae=audio_vae, connectors=_Connectors(), vocoder=None)
    pipe = getattr(d, pipeline)(**parts, transformer=model)
    accepted = inspect.signature(pipe.__call__).parameters
    neutral = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
    neutral = {side + name: x for name, x in neutral.items() for side in ("", "audio_") if side + name in accepted}
    text = {"prompt_embeds": prompt(), "prompt_attention_mask": prompt_mask()}
    job = Job(pipe, **pixels(VIDEO, 32, 8), latents=noise(4, VIDEO[0], grid=VIDEO, patch=1), **text, **neutral)
    return job, Expected([VIDEO])


def minimax_h3():
    """From a first and a last frame. Its shortest clip has 37 latent frames and 414 audio tokens."""
    from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import MiniMaxH3FL2VACoreDenoiseStep

    model = d.MiniMaxH3Transformer3DModel(
        **HEADS, hidden_size=32, num_layers=2, num_refiner_layers=1, ffn_dim=32, text_dim=WIDTH, freq_dim=16,
        time_embed_hidden_dim=16, time_embed_dim=16, rope_freq_dim=2,
    )  # fmt: skip
    schedulers = {"scheduler": d.MiniMaxH3Scheduler(), "audio_scheduler": d.MiniMaxH3Scheduler(shift=3.0)}
    pipe, grid = modular(MiniMaxH3FL2VACoreDenoiseStep(), transformer=model, **schedulers), (37, 3, 6)
    text = {"prompt_embeds": prompt(), "text_token_tags": torch.full([TEXT_LEN], pipe.text_tag)}
    frames = {"keyframe_anchors": ("first", "last"), "condition_latents": [noise(24, 1, grid=grid) for _ in range(2)]}
    latents = {"latents": noise(24, 37, grid=grid), "audio_latents": torch.randn(2, 32, 207)}
    steps = pipelines.STEPS + 1  # It counts the final sigma.
    job = ModularJob(pipe, height=96, width=192, num_inference_steps=steps, **latents, **text, **frames)
    return job, Expected([grid], before=TEXT_LEN + 2 * 18 + 414)


def kandinsky(pipeline="Kandinsky5T2VPipeline", **parts):
    model = d.Kandinsky5Transformer3DModel(
        in_text_dim=WIDTH, in_text_dim2=WIDTH, time_dim=16, model_dim=32, ff_dim=32, num_text_blocks=1,
        num_visual_blocks=2, axes_dims=ROPE, visual_cond=True,
    )  # fmt: skip
    pipe = getattr(d, pipeline)(**absent("_2", **parts), transformer=model)
    text = {"prompt_embeds_qwen": prompt(), "prompt_embeds_clip": prompt()[:, 0], "guidance_scale": 1.0}
    job = Job(pipe, **pixels(VIDEO), latents=noise(4, VIDEO[0], grid=VIDEO), **text)
    job.arguments["prompt_cu_seqlens"] = torch.tensor([0, TEXT_LEN])
    job.pack = lambda latents: torch.nn.functional.pad(latents.movedim(1, 4), (0, 5))  # No frame is given.
    return job, Expected([VIDEO])


class _Guardrail(torch.nn.Module):
    """Cosmos will not run without one. It is asked only about prompts and decoded frames."""

    device, dtype = torch.device("cpu"), torch.float32


def cosmos():
    """Predict 2, from a picture. The padding channel needs torchvision, and is left out."""
    model = d.CosmosTransformer3DModel(
        **HEADS, in_channels=5, out_channels=4, num_layers=2, text_embed_dim=WIDTH, adaln_lora_dim=8,
        concat_padding_mask=False, extra_pos_embed_type=None,
    )  # fmt: skip
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    parts = absent(vae=pipelines.complete_wan().vae, scheduler=scheduler, safety_checker=_Guardrail())
    pipe = d.Cosmos2VideoToWorldPipeline(**parts, transformer=model)
    clip = {"latents": noise(4, VIDEO[0], grid=VIDEO), "image": picture(96, 160)}
    return Job(pipe, **pixels(VIDEO), **clip, prompt_embeds=prompt(), guidance_scale=1.0), Expected(
        [VIDEO], conditioning=(0,)
    )
