"""The arguments that each family's pipeline gives its denoiser, as meta tensors."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Latents(NamedTuple):
    batch: int
    frames: int
    height: int
    width: int
    dtype: torch.dtype
    is_guided: bool = False
    references: int = 0  # input images, which an editing model takes as further tokens
    per_token_timesteps: bool = False

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(self.batch, *shape, dtype=self.dtype, device="meta")

    def video(self, channels: int) -> torch.Tensor:
        return self.empty(channels, self.frames, self.height, self.width)

    def with_guidance_batched(self) -> "Latents":
        """For the pipelines that run both branches of CFG in one call."""
        return self._replace(batch=self.batch * (1 + self.is_guided))


Inputs = dict[str, Any]
_REFERENCE_GRID = (1, 64, 64)  # Editing pipelines scale each input to a megapixel.


def inputs_for(model: Any, latents: Latents) -> Inputs | None:
    """None for a family that is not listed."""
    if (build := _BUILDERS.get(type(model).__name__)) is None:
        return None
    taken = inspect.signature(model.forward).parameters
    return {name: value for name, value in build(model.config, latents).items() if name in taken}


def _wan(config: Any, x: Latents) -> Inputs:
    tokens = x.frames * (x.height // config.patch_size[1]) * (x.width // config.patch_size[2])
    return {
        "hidden_states": x.video(config.in_channels),
        "timestep": (x.empty(tokens) if x.per_token_timesteps else x.empty()).float(),
        "encoder_hidden_states": x.empty(512, config.text_dim),
        "encoder_hidden_states_image": x.empty(257, config.image_dim) if config.image_dim else None,
        "control_hidden_states": x.video(config.get("vace_in_channels", 0)),
    }


def _hunyuan(config: Any, x: Latents) -> Inputs:
    return {
        "hidden_states": x.video(config.in_channels),
        "timestep": x.empty(),
        "guidance": x.empty(),
        "encoder_hidden_states": x.empty(256, config.text_embed_dim),
        "encoder_attention_mask": x.empty(256),
        "pooled_projections": x.empty(config.pooled_projection_dim),
    }


def _hunyuan_15(config: Any, x: Latents) -> Inputs:
    return {
        "hidden_states": x.video(config.in_channels),
        "timestep": x.empty(),
        "encoder_hidden_states": x.empty(1000, config.text_embed_dim),
        "encoder_attention_mask": x.empty(1000),
        "encoder_hidden_states_2": x.empty(256, config.text_embed_2_dim),
        "encoder_attention_mask_2": x.empty(256),
        "image_embeds": x.empty(730, config.image_embed_dim),
    }


def _cogvideox(config: Any, x: Latents) -> Inputs:
    x, step = x.with_guidance_batched(), config.patch_size_t or 1
    frames = x.frames + -x.frames % step
    tokens = frames // step * (x.height // config.patch_size) * (x.width // config.patch_size)
    table = torch.empty(tokens, config.attention_head_dim, device="meta")
    return {
        "hidden_states": x.empty(frames, config.in_channels, x.height, x.width),
        "timestep": x.empty(),
        "ofs": x.empty(),
        "encoder_hidden_states": x.empty(config.max_text_seq_length, config.text_embed_dim),
        "image_rotary_emb": (table, table) if config.use_rotary_positional_embeddings else None,
    }


def _ltx(config: Any, x: Latents) -> Inputs:
    x, tokens = x.with_guidance_batched(), x.frames * x.height * x.width
    return {
        "hidden_states": x.empty(tokens, config.in_channels),
        "timestep": x.empty(tokens) if x.references else x.empty(),
        "encoder_hidden_states": x.empty(128, config.caption_channels),
        "encoder_attention_mask": x.empty(128),
        "num_frames": x.frames,
        "height": x.height,
        "width": x.width,
    }


def _packed(config: Any, x: Latents) -> Inputs:
    """FLUX and its relatives, and Qwen-Image."""
    grids = [(1, x.height // 2, x.width // 2), *[_REFERENCE_GRID] * x.references]
    tokens, axes = sum(rows * columns for _, rows, columns in grids), len(config.axes_dims_rope)
    return {
        "hidden_states": x.empty(tokens, config.in_channels),
        "timestep": x.empty(),
        "guidance": x.empty() if config.get("guidance_embeds", "timestep_guidance_channels" in config) else None,
        "encoder_hidden_states": x.empty(512, config.joint_attention_dim),
        "pooled_projections": x.empty(config.get("pooled_projection_dim", 0)),
        "img_ids": x.empty(tokens, axes)[0],
        "txt_ids": x.empty(512, axes)[0],
        "img_shapes": [grids] * x.batch,
        "txt_seq_lens": [512] * x.batch,
    }


def _sd3(config: Any, x: Latents) -> Inputs:
    x = x.with_guidance_batched()
    return {
        "hidden_states": x.empty(config.in_channels, x.height, x.width),
        "timestep": x.empty(),
        "encoder_hidden_states": x.empty(77 + 256, config.joint_attention_dim),
        "pooled_projections": x.empty(config.pooled_projection_dim),
    }


_BUILDERS: dict[str, Callable[[Any, Latents], Inputs]] = {
    "WanTransformer3DModel": _wan,
    "WanVACETransformer3DModel": _wan,
    "ChronoEditTransformer3DModel": _wan,
    "SkyReelsV2Transformer3DModel": _wan,
    "HunyuanVideoTransformer3DModel": _hunyuan,
    "HunyuanVideo15Transformer3DModel": _hunyuan_15,
    "CogVideoXTransformer3DModel": _cogvideox,
    "LTXVideoTransformer3DModel": _ltx,
    "FluxTransformer2DModel": _packed,
    "Flux2Transformer2DModel": _packed,
    "ChromaTransformer2DModel": _packed,
    "QwenImageTransformer2DModel": _packed,
    "SD3Transformer2DModel": _sd3,
}
