"""The table of recipes. The first that fits a checkpoint is its own. docs/recipes.md gives the sources."""

from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.recipe import Recipe
from mindsd_kit.loading.spec import MAX_FRAMES

Test = Callable[[Checkpoint], object]


def _index_has(key: str) -> Test:
    return lambda checkpoint: checkpoint.index.get(key)


def _model_has(key: str) -> Test:
    return lambda checkpoint: checkpoint.config("transformer").get(key)


def _named(*words: str) -> Test:
    """Only for checkpoints whose configs are the same as another's."""
    return lambda checkpoint: any(word in checkpoint.name.lower() for word in words)


def _has_experts(checkpoint: Checkpoint) -> bool:
    return "transformer_2" in checkpoint.parts or checkpoint.index.get("boundary_ratio") is not None


def _is_wan_720p(checkpoint: Checkpoint) -> bool:
    """The 480p checkpoint differs from the others only in its scheduler's shift, which a copy may have changed."""
    is_shifted = (checkpoint.config("scheduler").get("flow_shift") or 0) >= 5
    return bool(_named("720p")(checkpoint) or (is_shifted and not _named("480p")(checkpoint)))


def _is_z_turbo(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.config("scheduler").get("shift") == 3 or _named("turbo")(checkpoint))


_480P, _720P = (832, 480), (1280, 720)
_WAN_T2V = "WanPipeline|WanModularPipeline|Wan22ModularPipeline|WanVideoToVideoPipeline"
_WAN_I2V = "WanImageToVideoPipeline|Wan*Image2VideoModularPipeline"
_COG, _COG_I2V = "CogVideoXPipeline|CogVideoXVideoToVideoPipeline", "CogVideoXImageToVideoPipeline"
_FORCING = "SkyReelsV2DiffusionForcing"
_VISION = ("torchvision",)

_video = partial(Recipe, multiple=16)
_wan = partial(_video, size=_480P, frames=81, steps=50, guidance=5, fps=16, dtypes={"image_encoder": "float32"})
_sky = partial(_video, size=(960, 544), frames=97, fps=24, dtypes={"image_encoder": "float32"})
# In transformers 5, LlamaTokenizerFast replaces the byte-level pre-tokenizer, and a prompt loses its spaces.
_hunyuan = partial(_video, size=_720P, frames=129, steps=50, fps=24, tokenizer="PreTrainedTokenizerFast", tiling=True)
_cog = partial(_video, size=(720, 480), frames=49, steps=50, guidance=6, fps=8, tiling=True)
_cog_15 = partial(_cog, when=_model_has("patch_size_t"), size=(1360, 768), frames=81, fps=16)
_cog_text = partial(_cog, pipelines=_COG, with_video="CogVideoXVideoToVideoPipeline")
_ltx = partial(Recipe, multiple=32)
_kandinsky = partial(_video, size=(768, 512), frames=121, steps=50, guidance=5, fps=24, needs=_VISION)
_K5 = "Kandinsky5T2VPipeline|Kandinsky5I2VPipeline"

RECIPES = [
    _wan("Wan 2.2 TI2V 5B", f"WanPipeline|{_WAN_I2V}", _index_has("expand_timesteps"), size=(1280, 704), frames=121,
         fps=24, with_image="WanImageToVideoPipeline"),
    _wan("Wan 2.2 T2V A14B", _WAN_T2V, _has_experts, size=_720P, steps=40, guidance=4,
         arguments={"guidance_scale_2": 3.0}),
    _wan("Wan 2.2 I2V A14B", _WAN_I2V, _has_experts, size=_720P, steps=40, guidance=3.5),
    _wan("Wan 2.1 T2V", _WAN_T2V, with_video="WanVideoToVideoPipeline"),
    _wan("Wan 2.1 I2V 720p", _WAN_I2V, _is_wan_720p, size=_720P, steps=40),
    _wan("Wan 2.1 I2V 480p", _WAN_I2V, steps=40),
    _wan("Wan VACE", "WanVACEPipeline|Wan22VaceModularPipeline"),
    _wan("Wan Animate", "WanAnimatePipeline", size=_720P, frames=None, steps=20, guidance=1, fps=30),
    _wan("ChronoEdit", "ChronoEditPipeline", size=_720P, frames=5),
    _sky("SkyReels-V2 DF", f"{_FORCING}*", with_image=f"{_FORCING}ImageToVideoPipeline",
         with_video=f"{_FORCING}VideoToVideoPipeline", arguments={"overlap_history": 17}),
    _sky("SkyReels-V2", "SkyReelsV2*"),
    _hunyuan("HunyuanVideo", "HunyuanVideoPipeline", guidance=6),
    _hunyuan("HunyuanVideo I2V", "HunyuanVideoImageToVideoPipeline"),
    _hunyuan("FramePack", "HunyuanVideoFramepackPipeline", size=_480P, frames=91, steps=30, guidance=9, fps=30),
    _video("HunyuanVideo 1.5", "HunyuanVideo15*", frames=121, steps=50, fps=24, both_sides=True, tiling=True),
    _cog_15("CogVideoX 1.5", _COG, remade_lengths=range(8, MAX_FRAMES, 8), with_video="CogVideoXVideoToVideoPipeline"),
    _cog_15("CogVideoX 1.5 I2V", _COG_I2V),
    _cog("CogVideoX 5B I2V", _COG_I2V, crops=True),
    _cog_text("CogVideoX 5B", when=_model_has("use_rotary_positional_embeddings")),
    _cog_text("CogVideoX 2B", dtypes={"default": "float16"}),
    _video("Mochi", "MochiPipeline", size=(848, 480), frames=85, steps=64, guidance=4.5, fps=30, tiling=True),
    _ltx("LTX-Video", "LTXPipeline|LTXImageToVideoPipeline|LTXConditionPipeline", size=(704, 512), frames=161,
         with_image="LTXImageToVideoPipeline", with_video="LTXConditionPipeline"),
    _ltx("LTX-2", "LTX2Pipeline|LTX2ImageToVideoPipeline", size=(768, 512), with_image="LTX2ImageToVideoPipeline"),
    Recipe("MiniMax-H3", "MiniMaxH3ModularPipeline", frames=124, fps=24, multiple=32, both_sides=True,
           lengths=range(108, 346), needs=_VISION, unused=("transformer_ref",)),
    _kandinsky("Kandinsky 5 distilled", _K5, _named("distilled"), steps=16, guidance=1),
    _kandinsky("Kandinsky 5 nocfg", _K5, _named("nocfg"), guidance=1),
    _kandinsky("Kandinsky 5", _K5),
    _video("Cosmos", "Cosmos[2TV]*", needs=(*_VISION, "cosmos_guardrail")),
    Recipe("FLUX.1 Kontext", "FluxKontextPipeline", size=(1024, 1024), guidance=2.5),
    Recipe("FLUX.1 dev", "FluxPipeline", _model_has("guidance_embeds"), steps=50, guidance=3.5),
    Recipe("FLUX.1 schnell", "FluxPipeline", steps=4, guidance=0),
    Recipe("FLUX.2 dev", "Flux2Pipeline", steps=50, guidance=4, needs=_VISION),
    Recipe("FLUX.2 klein", "Flux2KleinPipeline", _index_has("is_distilled"), steps=4, guidance=1),
    Recipe("FLUX 3", "Flux3*ModularPipeline", dtypes={"vae": "float32"}, needs=_VISION),
    Recipe("Chroma", "ChromaPipeline"),
    Recipe("Qwen-Image", "QwenImagePipeline", size=(1328, 1328), steps=50, guidance=4),
    Recipe("Qwen-Image-Edit", "QwenImageEdit*Pipeline", guidance=4, needs=_VISION),
    Recipe("Z-Image-Turbo", "ZImagePipeline", _is_z_turbo, steps=8, guidance=0, multiple=16),
]  # fmt: skip


def recipe_of(checkpoint: Checkpoint) -> Recipe:
    """A checkpoint that is not in the table gets a recipe that leaves everything to its pipeline."""
    name = checkpoint.pipeline_class.__name__
    for recipe in RECIPES:
        if any(fnmatchcase(name, pattern) for pattern in recipe.pipelines.split("|")) and recipe.when(checkpoint):
            return _completed(recipe, checkpoint)
    return Recipe()


def _completed(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """With what follows from the checkpoint's own components."""
    if checkpoint.classes.get("vae") == "AutoencoderKLWan":  # Wan 5B's compresses twice as much.
        stride = checkpoint.config("vae").get("scale_factor_spatial") or 8
        recipe = replace(recipe, multiple=max(recipe.multiple, 2 * stride))
    if recipe.crops:
        model = checkpoint.config("transformer")
        recipe = replace(recipe, size=(8 * model.get("sample_width", 90), 8 * model.get("sample_height", 60)))
    return recipe
