"""The table of model families."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.layout import Span

Spans = tuple[Span, ...]


@dataclass(frozen=True)
class Family:
    blocks: tuple[str, ...]  # the model's lists of blocks, in execution order
    attention: str  # a block's self-attention module
    layout_inputs: tuple[str, ...]  # the tensor arguments of `forward` that `layout` needs
    layout: Callable[..., Spans | None]  # (model config, *those tensors); None if the tokens form no grid
    cross_attention: str | None = None  # a block's other attention module, which is always dense
    timestep_scale: float = 1.0  # the scheduler's timestep over the one that the model is given

    def attention_modules(self, model: torch.nn.Module, name: str | None) -> list[torch.nn.Module]:
        return [getattr(block, name) for blocks in self.blocks for block in getattr(model, blocks)] if name else []


def _wan_layout(config: Any, latents: torch.Tensor) -> Spans:
    frames, height, width = (side // patch for side, patch in zip(latents.shape[2:], config.patch_size, strict=True))
    return (Span.of_grid((frames, height, width)),)


def _flux_layout(config: Any, text: torch.Tensor, image_ids: torch.Tensor) -> Spans | None:
    """Text, then one grid for each run of an image number in the (image, row, column) ids."""
    ids = (image_ids[0] if image_ids.ndim == 3 else image_ids).cpu().long()
    spans = [Span(text.shape[1])]
    for image in ids.split(ids[:, 0].unique_consecutive(return_counts=True)[1].tolist()):
        cells = image[:, 1:] - image[0, 1:]
        height, width = (cells[-1] + 1).tolist()
        if min(height, width) < 1 or height * width != len(cells):
            return None
        if not torch.equal(cells[:, 0] * width + cells[:, 1], torch.arange(len(cells), device="cpu")):
            return None
        spans.append(Span.of_grid((1, height, width)))
    return tuple(spans)


FAMILIES = {
    "WanTransformer3DModel": Family(("blocks",), "attn1", ("hidden_states",), _wan_layout, cross_attention="attn2"),
    "FluxTransformer2DModel": Family(
        ("transformer_blocks", "single_transformer_blocks"),
        "attn",
        ("encoder_hidden_states", "img_ids"),
        _flux_layout,
        timestep_scale=1000.0,
    ),
}


def family_of(model: object) -> Family | None:
    return next((FAMILIES[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in FAMILIES), None)


def unsupported(class_name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"cannot patch {class_name}; the supported models are {', '.join(FAMILIES)}, "
        "and transformers' Swin and SAM-style vision encoders. "
        "Other models can call mindsd_kit.SparseAttention themselves"
    )
