"""The demo transformer and its inputs, shared by training and generation."""

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

from mindsd_kit.demo.vocabulary import ATTRIBUTES, DIRECTIONS

FRAMES, SIZE, PATCH = 16, 64, 4
MAX_TOKENS_PER_AXIS = 64
HALF_TRAVEL = 0.4  # of a shape during a clip, in units of half the picture's side


def build_transformer() -> WanTransformer3DModel:
    """An untrained model that predicts the clean clip from a noisy one and its pixel coordinates."""
    return WanTransformer3DModel(
        patch_size=(1, PATCH, PATCH),
        num_attention_heads=2,
        attention_head_dim=64,
        in_channels=5,
        out_channels=3,
        text_dim=sum(map(len, ATTRIBUTES)),
        freq_dim=64,
        ffn_dim=384,
        num_layers=4,
        rope_max_seq_len=MAX_TOKENS_PER_AXIS,
    )


def embed_words(words: torch.Tensor) -> torch.Tensor:
    """One text token for each clip, from `[B, 3]` indices of its colour, shape and direction."""
    parts = [F.one_hot(words[:, slot], len(group)) for slot, group in enumerate(ATTRIBUTES)]
    return torch.cat(parts, dim=1).float()[:, None]


def headings(words: torch.Tensor) -> torch.Tensor:
    return torch.tensor(list(DIRECTIONS.values()), dtype=torch.float32)[words[:, 2]]


def moving_coordinates(words: torch.Tensor, frames: int, height: int, width: int) -> torch.Tensor:
    """`[B, 2, frames, height, width]`: each pixel's x and y, seen from a point that moves in the prompted direction.

    With these as extra channels, attention can average its way to a shape's path. A model this small does not learn
    motion from Wan's relative positions alone.
    """
    axes = [(torch.arange(length) + 0.5) * 2 / length - 1 for length in (frames, height, width)]
    time, y, x = torch.meshgrid(*axes, indexing="ij")
    return torch.stack([x, y]) - HALF_TRAVEL * headings(words)[..., None, None, None] * time
