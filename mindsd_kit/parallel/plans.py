"""Where each family's tokens are divided among the ranks, and where they come together again.

Only the image or video is divided unless a plan says otherwise. Text is short, and each rank keeps all of it, so
padding masks and cross-attention need no care.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mindsd_kit.models import Family


class Shard(NamedTuple):
    """Keep this rank's share of a tensor, or of each in a list. One without that axis, or of length 1 there, stays."""

    axis: int
    is_text: bool = False
    ndim: int | None = None  # A tensor with another number of axes stays.
    by_length: bool = False  # So does one that is not as long as the image or video.


GATHER = "gather"  # the whole of a tensor that is split along axis 1
COUNT = "count"  # a number of leading video tokens, of which this rank has some
Action = Shard | str


@dataclass(frozen=True)
class ShardingPlan:
    """Modules are named as in `named_modules`, where `*` is every block and `-1` the last. The model itself is "".

    Attributes:
        inputs: module → argument of its `forward` → action.
        outputs: module → action on its output; or on only the first of its outputs, if it is in `first_only`.
        unless: arguments of the model with which a pass cannot be split. It then runs whole on every rank.
        needs_last_block: the model cannot go on to its head with a share, so `first_block` cannot cut it short.
    """

    inputs: Mapping[str, Mapping[str, Action]]
    outputs: Mapping[str, Action] = field(default_factory=dict)
    first_only: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    needs_last_block: bool = False


_TOKENS, _ROWS = Shard(1), Shard(0)
_STATE = {"hidden_states": _TOKENS}
_FIRST_BLOCK = {"transformer_blocks.0": _STATE}
_HEAD = {"proj_out": GATHER}
_HINTS = dict.fromkeys(["controlnet_block_samples", "controlnet_single_block_samples"], _TOKENS)
_WAN = ShardingPlan({"": {"timestep": _TOKENS}, "blocks.0": _STATE}, {"rope": _TOKENS, **_HEAD})
_COSMOS_TIMES = dict.fromkeys(["embedded_timestep", "temb"], Shard(1, ndim=3))
_BOTH_LISTS = ("transformer_blocks.*", "single_transformer_blocks.*")
# FLUX's text is an eighth of the sequence, and would be most of a rank's share.
_FLUX_TEXT = {"encoder_hidden_states": Shard(1, is_text=True), "txt_ids": Shard(-2, is_text=True)}
_FLUX = ShardingPlan({"": {**_STATE, "img_ids": Shard(-2), **_FLUX_TEXT, **_HINTS}}, _HEAD, unless=("kv_cache_mode",))

PLANS = {
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": replace(
        _WAN, inputs={"vace_blocks.0": {**_STATE, "control_hidden_states": _TOKENS}, "blocks.0": _STATE}
    ),
    "WanAnimateTransformer3DModel": ShardingPlan(  # Its face adapters attend frame by frame.
        {"blocks.0": _STATE, "face_adapter.*": {"hidden_states": GATHER}},
        {"rope": _TOKENS, "face_adapter.*": _TOKENS, **_HEAD},
    ),
    "ChronoEditTransformer3DModel": _WAN,
    "SkyReelsV2Transformer3DModel": replace(_WAN, inputs={"blocks.0": _STATE}, unless=("enable_diffusion_forcing",)),
    "HunyuanVideoTransformer3DModel": ShardingPlan(
        {**_FIRST_BLOCK, **{blocks: {"num_tokens": COUNT} for blocks in _BOTH_LISTS}}, {"rope": _ROWS, **_HEAD}
    ),
    "HunyuanVideo15Transformer3DModel": ShardingPlan(_FIRST_BLOCK, {"rope": _ROWS, **_HEAD}),
    "HunyuanVideoFramepackTransformer3DModel": ShardingPlan(
        {**_FIRST_BLOCK, **{blocks: dict.fromkeys(["freqs_cis", "image_rotary_emb"], _ROWS) for blocks in _BOTH_LISTS}},
        {"single_transformer_blocks.-1": GATHER},  # The history is cut off before the head.
        first_only=("single_transformer_blocks.-1",),
    ),
    "CogVideoXTransformer3DModel": ShardingPlan({"": {"image_rotary_emb": _ROWS}, **_FIRST_BLOCK}, _HEAD),
    "LTXVideoTransformer3DModel": ShardingPlan({"": {"timestep": _TOKENS}, **_FIRST_BLOCK}, {"rope": _TOKENS, **_HEAD}),
    "LTX2VideoTransformer3DModel": ShardingPlan(
        {
            "": {"timestep": _TOKENS},
            **_FIRST_BLOCK,
            "transformer_blocks.*.audio_to_video_attn": {"query_rotary_emb": Shard(-2)},
            "transformer_blocks.*.video_to_audio_attn": {"encoder_hidden_states": GATHER},
        },
        {"rope": Shard(-2), **_HEAD},
    ),
    "MiniMaxH3Transformer3DModel": ShardingPlan(
        {**_FIRST_BLOCK, "transformer_blocks.*": {"adaln_indices": _ROWS}, "norm_out": {"timestep_indices": _ROWS}},
        {"rope": _ROWS, **_HEAD, "audio_proj_out": GATHER},
    ),
    "Kandinsky5Transformer3DModel": ShardingPlan(
        {"visual_transformer_blocks.0": {"visual_embed": _TOKENS}, "visual_transformer_blocks.*": {"rope": _TOKENS}},
        {"visual_transformer_blocks.-1": GATHER},
        unless=("sparse_params",),
        needs_last_block=True,
    ),
    "CosmosTransformer3DModel": ShardingPlan(
        {
            "": {"block_controlnet_hidden_states": _TOKENS},
            **_FIRST_BLOCK,
            "transformer_blocks.*": {**_COSMOS_TIMES, "extra_pos_emb": _TOKENS},
            "norm_out": _COSMOS_TIMES,
        },
        {"rope": _ROWS, **_HEAD},
    ),
    "MochiTransformer3DModel": ShardingPlan(_FIRST_BLOCK, {"rope": _ROWS, **_HEAD}),
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX,
    "QwenImageTransformer2DModel": ShardingPlan(
        {"": {**_STATE, **_HINTS}, "transformer_blocks.*": {"modulate_index": _TOKENS}},
        {"pos_embed": _ROWS, **_HEAD},
        first_only=("pos_embed",),
    ),
}


def plan_of(model: object, family: Family, theirs: Mapping[str, Any] | None) -> ShardingPlan | None:
    """Ours for the model's class or a base of it. A registered family may vouch for diffusers' own, `theirs`."""
    ours = next((PLANS[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in PLANS), None)
    return ours or (_translated(theirs, family.prompt) if theirs and family.parallel else None)


def _translated(theirs: Mapping[str, Any], prompt: str) -> ShardingPlan | None:
    """diffusers splits the text too, and does not say which tensors are text."""
    inputs: dict[str, dict[str, Action]] = {}
    outputs: dict[str, Action] = {}
    for path, entry in theirs.items():
        if not isinstance(entry, Mapping):
            if any(each.gather_dim != 1 for each in _listed(entry)):
                return None
            outputs[path] = GATHER
            continue
        for name, each in entry.items():
            first = _listed(each)[0]
            shard = Shard(first.split_dim, ndim=first.expected_dims, by_length=True)
            if first.split_output:
                outputs.setdefault(path, shard)
            elif name != prompt:
                inputs.setdefault(path, {})[name] = shard
    return ShardingPlan(inputs, outputs)


def _listed(entry: Any) -> list[Any]:
    return list(entry) if isinstance(entry, list | tuple) else [entry]
