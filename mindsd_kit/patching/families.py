"""The table of model families."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from mindsd_kit.errors import ArgumentError, ArgumentTypeError, UnsupportedModelError, brief
from mindsd_kit.layout import Grid, Span
from mindsd_kit.patching import grids


@dataclass(frozen=True)
class Family:
    """Where a kind of model keeps its attention, and what its tokens are.

    Attributes:
        self_attention: patterns for the names of the self-attention modules, in execution order. Within one
            pattern, `|` separates alternatives.
        grids: `(model.config, arguments of forward by name)` → the (frames, height, width) of the picture, then of
            any reference images; or None to stay dense. It should read only shapes, so that it compiles.
        text: where the other tokens of a call are, which stay exact: "first", "last", or None if there are none.
        cross_attention: patterns for the modules that are always dense.
        timestep: the name of the timestep argument.
        to_scheduler_time: from that argument's value to the scheduler's.
        decode: for a `grids` that returns a tensor of positions, finds the grids in its values.
        pyramid: layers work on the grid halved any number of times, as in a UNet.
        square_mask: the model spells key padding out as an S×S mask.
        cacheable: diffusers' FirstBlockCache may skip its blocks. Not so if something is added between them.
        parallel: diffusers' Ulysses works, splitting text and picture tokens separately.
    """

    self_attention: Sequence[str]
    grids: Callable[[Any, Mapping[str, Any]], Sequence[Sequence[int]] | torch.Tensor | None]
    text: str | None = None
    cross_attention: Sequence[str] = ()
    timestep: str = "timestep"
    to_scheduler_time: Callable[[float], float] = float
    decode: Callable[[torch.Tensor], list[Grid] | None] | None = None
    pyramid: bool = False
    square_mask: bool = False
    cacheable: bool = True
    parallel: bool = False

    def __post_init__(self) -> None:
        for name in ("self_attention", "cross_attention"):
            patterns = getattr(self, name)
            if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
                raise ArgumentTypeError(f"{name}={brief(patterns)} must be a list such as ['blocks.*.attn1']")
        if self.text not in (None, "first", "last"):
            raise ArgumentError(f"text={brief(self.text)} must be 'first', 'last' or None")
        if not callable(self.grids):
            raise ArgumentTypeError(f"grids={brief(self.grids)} must be a function of (config, inputs)")

    def spans(self, found: Sequence[Grid], tokens: int) -> tuple[Span, ...] | None:
        """The layout of a call with this many tokens, if it fits the grids that were found."""
        while self.pyramid and max(found[0]) > 1 and math.prod(found[0]) > tokens:
            found = [(1, (found[0][1] + 1) // 2, (found[0][2] + 1) // 2)]
        pictures = tuple(map(Span.of_grid, found))
        others = tokens - sum(span.length for span in pictures)
        if others == 0:
            return pictures
        if others < 0 or self.text is None:
            return None
        return (Span(others), *pictures) if self.text == "first" else (*pictures, Span(others))


def find_modules(model: torch.nn.Module, patterns: Sequence[str]) -> list[torch.nn.Module]:
    named = list(model.named_modules())
    return [
        module
        for pattern in patterns
        for name, module in named
        if any(fnmatchcase(name, alternative) for alternative in pattern.split("|"))
    ]


def _thousandths(t: float) -> float:
    return 1000 * t


_ATTN, _ATTN1, _ATTN2 = (f"transformer_blocks.*.{name}" for name in ("attn", "attn1", "attn2"))
_TWO_STREAMS = (_ATTN, "single_transformer_blocks.*.attn")
_UNET_PARTS = ("down_blocks", "mid_block", "up_blocks")
_FLUX = Family(
    _TWO_STREAMS, grids.flux_ids, "first", to_scheduler_time=_thousandths, decode=grids.from_image_ids, parallel=True
)

FAMILIES = {
    "WanTransformer3DModel": Family(["blocks.*.attn1"], grids.wan, cross_attention=["blocks.*.attn2"], parallel=True),
    "WanVACETransformer3DModel": Family(
        ["vace_blocks.*.attn1", "blocks.*.attn1"], grids.wan, cross_attention=["*blocks.*.attn2"], cacheable=False
    ),
    "HunyuanVideoTransformer3DModel": Family(_TWO_STREAMS, grids.video, "last"),
    "HunyuanVideo15Transformer3DModel": Family([_ATTN], grids.video, "last", square_mask=True),
    "CogVideoXTransformer3DModel": Family([_ATTN1], grids.cogvideox, "first"),
    "LTXVideoTransformer3DModel": Family([_ATTN1], grids.ltx, "first", [_ATTN2], decode=grids.from_video_coords),
    "MochiTransformer3DModel": Family([_ATTN1], grids.video, "last"),
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": replace(_FLUX, cacheable=False),
    "QwenImageTransformer2DModel": Family([_ATTN], grids.qwen, "first", to_scheduler_time=_thousandths, parallel=True),
    "SD3Transformer2DModel": Family([f"{_ATTN}|{_ATTN2}"], grids.image, "last"),
    "ZImageTransformer2DModel": Family(
        ["noise_refiner.*.attention", "layers.*.attention"],
        grids.z_image,
        "last",
        timestep="t",
        to_scheduler_time=lambda t: 1000 * (1 - t),
    ),
    "PixArtTransformer2DModel": Family([_ATTN1], grids.image, cross_attention=[_ATTN2]),
    "UNet2DConditionModel": Family(
        [f"{part}.*.attn1" for part in _UNET_PARTS], grids.unet, cross_attention=["*.attn2"], pyramid=True
    ),
}


def family_of(model: object) -> Family | None:
    return next((FAMILIES[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in FAMILIES), None)


def register_family(class_name: str, family: Family) -> None:
    """Let `patch` handle models of the class with this name, and its subclasses."""
    if not isinstance(class_name, str) or not isinstance(family, Family):
        raise ArgumentTypeError(f"pass a class name and a Family, not {brief(class_name)} and {brief(family)}")
    FAMILIES[class_name] = family


def unsupported(class_name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"cannot patch {class_name}. The known models are {', '.join(FAMILIES)}, and transformers' Swin and "
        "SAM-style vision encoders. To add a family:\n\n"
        "    from mindsd_kit.experimental import Family, register_family\n\n"
        "    def grids(config, inputs):  # the tokens' (frames, height, width)\n"
        '        frames, height, width = inputs["hidden_states"].shape[2:]\n'
        "        return [(frames, height // config.patch_size, width // config.patch_size)]\n\n"
        f'    register_family({class_name!r}, Family(["transformer_blocks.*.attn1"], grids, text=None))'
    )
