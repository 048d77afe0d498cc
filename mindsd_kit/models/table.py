"""The table of model families."""

from dataclasses import replace

import torch

from mindsd_kit.errors import ArgumentTypeError, brief
from mindsd_kit.models import conditioning, grids
from mindsd_kit.models.family import Family


def _thousandths(t: float) -> float:
    return 1000 * t


_ATTN, _ATTN1, _ATTN2 = (f"transformer_blocks.*.{name}" for name in ("attn", "attn1", "attn2"))
_SINGLE = "single_transformer_blocks.*.attn"
_UNET_PARTS = ("down_blocks", "mid_block", "up_blocks")
_WAN = Family(["blocks.*.attn1"], grids.wan, cross_attention=["blocks.*.attn2"], given=conditioning.wan)
_FLUX = Family([_ATTN, _SINGLE], grids.flux_ids, "first", to_scheduler_time=_thousandths, decode=grids.from_image_ids)
_HUNYUAN = Family([_ATTN, _SINGLE], grids.video, "last")

FAMILIES = {
    "WanTransformer3DModel": replace(_WAN, parallel=True),
    "WanVACETransformer3DModel": Family(
        ["vace_blocks.*.attn1", "blocks.*.attn1"],
        grids.wan,
        cross_attention=["*blocks.*.attn2"],
        given=conditioning.vace,
    ),
    "WanAnimateTransformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN,
    "SkyReelsV2Transformer3DModel": replace(_WAN, given=conditioning.skyreels),
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "HunyuanVideo15Transformer3DModel": Family(
        [_ATTN], grids.video, "last", square_mask=True, given=conditioning.hunyuan_15
    ),
    "HunyuanVideoFramepackTransformer3DModel": replace(
        _HUNYUAN, given=conditioning.none, history=grids.framepack_history
    ),
    "CogVideoXTransformer3DModel": Family([_ATTN1], grids.cogvideox, "first"),
    "LTXVideoTransformer3DModel": Family([_ATTN1], grids.ltx, "first", [_ATTN2], decode=grids.from_video_coords),
    "LTX2VideoTransformer3DModel": Family(
        [_ATTN1],
        grids.ltx,
        "last",
        [_ATTN2, "transformer_blocks.*.audio_attn?", "transformer_blocks.*_to_*_attn"],
        decode=grids.from_leading_video,
        stands_aside=lambda kwargs: bool(kwargs.get("all_perturbed")),  # Spatio-temporal guidance skips attention.
    ),
    "MiniMaxH3Transformer3DModel": Family(
        [_ATTN],
        lambda config, inputs: inputs["position_ids"],
        "first",
        to_scheduler_time=None,
        decode=grids.from_trailing_video,
        given=conditioning.none,
    ),
    "Kandinsky5Transformer3DModel": Family(
        ["visual_transformer_blocks.*.self_attention"],
        grids.kandinsky,
        cross_attention=["visual_transformer_blocks.*.cross_attention"],
        given=conditioning.kandinsky,
        # NABLA's mask is for flex attention alone. An eager call is counted as dense, since it has no grid.
        stands_aside=lambda kwargs: torch.compiler.is_compiling() and kwargs.get("sparse_params") is not None,
    ),
    # Each generation of Cosmos has its own unit of time.
    "CosmosTransformer3DModel": Family(
        [_ATTN1], grids.wan, cross_attention=[_ATTN2], to_scheduler_time=None, given=conditioning.cosmos
    ),
    "MochiTransformer3DModel": Family([_ATTN1], grids.video, "last"),
    "FluxTransformer2DModel": replace(_FLUX, parallel=True),
    "Flux2Transformer2DModel": replace(_FLUX, parallel=True),
    "Flux3Transformer2DModel": replace(
        _FLUX,
        self_attention=["mode_blocks.image.*.attn", _SINGLE],
        grids=grids.flux_3_ids,
        cross_attention=["txt_mode_blocks.*.attn", "mode_blocks.image_cond.*.attn"],
        feeders=["txt_mode_blocks", "mode_blocks.image_cond"],
    ),
    "ChromaTransformer2DModel": replace(_FLUX, square_mask=True),
    "QwenImageTransformer2DModel": Family([_ATTN], grids.qwen, "first", to_scheduler_time=_thousandths, parallel=True),
    "SD3Transformer2DModel": Family([f"{_ATTN}|{_ATTN2}"], grids.image, "last"),
    "ZImageTransformer2DModel": Family(
        ["noise_refiner.*.attention", "layers.*.attention"],
        grids.z_image,
        "last",
        timestep="t",
        to_scheduler_time=lambda t: 1000 * (1 - t),
        prompt="cap_feats",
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
