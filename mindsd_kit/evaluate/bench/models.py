"""A few blocks of real models at their real width, with random weights, and the inputs of one pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mindsd_kit.evaluate.bench.sparse_kernel import HUNYUAN_720P, WAN_480P, WAN_720P
from mindsd_kit.layout import Grid

Built = tuple[torch.nn.Module, dict[str, torch.Tensor]]

_TEXT_WIDTH = 256  # Narrow, so that embeddings weigh as little here as they do beside all of a model's blocks.


class Model(NamedTuple):
    name: str
    tokens: int  # of the image or video
    branches: int  # passes in a step
    heads: int
    build: Callable[[int, Grid], Built]  # from the heads and the grid, on the default device


def wan(heads: int, grid: Grid, ffn_per_head: float, blocks: int) -> Built:
    from diffusers import WanTransformer3DModel

    frames, height, width = grid
    model = WanTransformer3DModel(
        num_attention_heads=heads,
        ffn_dim=round(heads * ffn_per_head),
        num_layers=blocks,
        text_dim=_TEXT_WIDTH,
        rope_max_seq_len=max(grid),
    )
    return model, {
        "hidden_states": torch.randn(1, 16, frames, 2 * height, 2 * width),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 512, _TEXT_WIDTH),
    }


def _joint(model_class: Any, heads: int, text_width_key: str) -> torch.nn.Module:
    """One double block and two single ones, which is the ratio in both models."""
    sizes = {"num_attention_heads": heads, "num_layers": 1, "num_single_layers": 2, text_width_key: _TEXT_WIDTH}
    return model_class(**sizes, guidance_embeds=False)


def _hunyuan_video(heads: int, grid: Grid) -> Built:
    from diffusers import HunyuanVideoTransformer3DModel

    frames, height, width = grid
    return _joint(HunyuanVideoTransformer3DModel, heads, "text_embed_dim"), {
        "hidden_states": torch.randn(1, 16, frames, 2 * height, 2 * width),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 256, _TEXT_WIDTH),
        "encoder_attention_mask": (torch.arange(256) < 77).float()[None],
        "pooled_projections": torch.randn(1, 768),
    }


def _flux(heads: int, grid: Grid) -> Built:
    from diffusers import FluxTransformer2DModel

    frames, height, width = grid
    positions = torch.cartesian_prod(*map(torch.arange, (1, frames * height, width)))
    return _joint(FluxTransformer2DModel, heads, "joint_attention_dim"), {
        "hidden_states": torch.randn(1, len(positions), 64),
        "timestep": torch.tensor([0.5]),
        "encoder_hidden_states": torch.randn(1, 512, _TEXT_WIDTH),
        "pooled_projections": torch.randn(1, 768),
        "img_ids": positions,
        "txt_ids": positions.new_zeros(512, 3),
    }


MODELS = [
    Model("4 blocks of Wan 1.3B", WAN_480P, 2, 12, functools.partial(wan, ffn_per_head=8960 / 12, blocks=4)),
    Model("2 blocks of Wan 14B", WAN_720P, 2, 40, functools.partial(wan, ffn_per_head=13_824 / 40, blocks=2)),
    Model("3 blocks of HunyuanVideo", HUNYUAN_720P, 1, 24, _hunyuan_video),
    Model("3 blocks of FLUX", 64 * 64, 1, 24, _flux),
    Model("3 blocks of FLUX", 128 * 128, 1, 24, _flux),
]


def build(model: Model, grid: Grid, device: torch.device, dtype: torch.dtype) -> Built:
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        module, inputs = model.build(model.heads, grid)
    cast = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    return torch.nn.Module.to(module, dtype).eval(), cast
