"""The demo transformer and its inputs, shared by training and generation."""

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

from mindsd_kit.demo.vocabulary import ATTRIBUTES

FRAMES, SIZE, PATCH = 16, 64, 4
MAX_TOKENS_PER_AXIS = 64


def build_transformer() -> WanTransformer3DModel:
    """An untrained model that predicts the clean clip from a noisy one and its pixel coordinates."""
    return WanTransformer3DModel(
        patch_size=(1, PATCH, PATCH),
        num_attention_heads=2,
        attention_head_dim=64,
        in_channels=6,
        out_channels=3,
        text_dim=sum(map(len, ATTRIBUTES)),
        freq_dim=64,
        ffn_dim=384,
        num_layers=4,
        rope_max_seq_len=MAX_TOKENS_PER_AXIS,
    )


def embed_subjects(attributes: torch.Tensor) -> torch.Tensor:
    """One text token per shape, from `[..., 3]` indices of its colour, shape and direction."""
    parts = [F.one_hot(attributes[..., slot], len(group)) for slot, group in enumerate(ATTRIBUTES)]
    return torch.cat(parts, dim=-1).float()


def coordinates(frames: int, height: int, width: int) -> torch.Tensor:
    """Time, row and column of each pixel, from -1 to 1, as `[3, frames, height, width]`.

    Wan's rotary positions are relative. With absolute ones as extra channels, attention can average
    its way to a shape's centre, which a model this small needs to draw clean outlines.
    """
    axes = [(torch.arange(length) + 0.5) * 2 / length - 1 for length in (frames, height, width)]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))
