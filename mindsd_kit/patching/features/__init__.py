"""What a patch does to a denoiser or a pipeline, one feature a file."""

from mindsd_kit.patching.features.compilation import Compilation
from mindsd_kit.patching.features.decoding import FastDecode
from mindsd_kit.patching.features.first_block_cache import FirstBlockCache
from mindsd_kit.patching.features.fused_layers import FusedLayers
from mindsd_kit.patching.features.guidance import GuidanceParallel
from mindsd_kit.patching.features.replay_cache import ReplayCache
from mindsd_kit.patching.features.sharded_weights import ShardedWeights
from mindsd_kit.patching.features.sparse_attention import SparseSelfAttention
from mindsd_kit.patching.features.stage_times import PassTimes, StageTimes
from mindsd_kit.patching.features.ulysses import Ulysses
from mindsd_kit.patching.features.weights_note import ComponentsNote, WeightsNote
from mindsd_kit.patching.patch_state import PipelineFeature
from mindsd_kit.patching.patched_model import Feature

# Installed in this order, and removed in reverse. An earlier feature's `around` is outside a later one's.
FEATURES: list[type[Feature]] = [
    PassTimes,
    SparseSelfAttention,
    ReplayCache,  # A pass that it skips reaches none of the later ones.
    GuidanceParallel,
    ShardedWeights,
    FirstBlockCache,
    FusedLayers,
    Ulysses,
    Compilation,
    WeightsNote,
]

# The same for the features that act on the pipeline as a whole.
PIPELINE_FEATURES: list[type[PipelineFeature]] = [
    StageTimes,
    FastDecode,
    ComponentsNote,
]
