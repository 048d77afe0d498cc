"""How a call is cut into tiles: a default for each architecture, and a few others that the device's profile may pick.

The sm_90 defaults for heads of 128 were timed on an H200. The others are chosen to fit shared memory and registers,
which the tests check by compiling.
"""

import math
from typing import NamedTuple

import torch

from mindsd_kit.kernels import gpu
from mindsd_kit.plan import BlockPlan, block_count

HOPPER_TILE = 128
LAUNCH_SETTINGS = 5  # of the portable kernel
# Hopper and Ada cut a sum of FP8 products to 14 bits at every step, so a long one shrinks. The kernels have no
# registers for a second sum, so a long list is shared out among several launches, which merge their results.
FP8_RUN = 16_384  # keys
_SMALLEST_PIECE = 32  # 8-bit products need this many keys


class Tiling(NamedTuple):
    queries: int  # of one program
    keys: int  # of a piece: the run of packed keys that one entry of a list stands for
    warps: int
    stages: int
    pieces: int = 1  # of a tile: what one turn of the main loop takes
    masked: bool = False  # whether a piece may straddle key blocks, so that each key needs its own look at the mask

    @property
    def tile(self) -> int:
        return self.keys * self.pieces


# By the head size rounded up to 64, 128 or 256. A piece's address comes from a load of its own, which takes half of
# the pipeline stages, so 5 stages buffer 3 pieces.
_HALF = {
    "sm_90": {64: Tiling(128, 64, 8, 5), 128: Tiling(128, 64, 8, 5), 256: Tiling(64, 32, 8, 3)},
    "sm": {64: Tiling(128, 64, 8, 5), 128: Tiling(128, 32, 8, 5), 256: Tiling(64, 32, 8, 3)},
    "gfx": {64: Tiling(128, 64, 4, 1), 128: Tiling(128, 64, 4, 1), 256: Tiling(64, 32, 4, 1)},
}
_EIGHT_BITS = {
    "sm_90": {64: Tiling(128, 64, 4, 5), 128: Tiling(128, 64, 4, 5), 256: Tiling(64, 32, 8, 3)},
    "sm": {64: Tiling(128, 64, 8, 5), 128: Tiling(128, 64, 8, 5), 256: Tiling(64, 32, 8, 3)},
    "gfx": _HALF["gfx"],
}
_FLOAT32 = {64: Tiling(64, 32, 4, 1), 128: Tiling(32, 32, 4, 1), 256: Tiling(16, 16, 4, 1)}


def power_of_two(size: int, least: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), least)


def _launch_settings(default: Tiling) -> list[Tiling]:
    """The default, and each of its choices made the other way. Not all of them fit every GPU."""
    return [
        default,
        default._replace(warps=4 if default.warps == 8 else 8),
        default._replace(stages=2 if default.stages < 5 else 3),
        default._replace(keys=64 if default.keys == 32 else 32, stages=min(default.stages, 3)),
        default._replace(queries=default.queries // 2, warps=4) if default.queries > 16 else default,
    ]


def portable_tiling(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan) -> Tiling:
    """Small blocks get small tiles. A block that is the whole sequence does not, so all lengths share a kernel."""
    architecture = gpu.architecture(q.device)
    family = architecture if architecture in _HALF else "gfx" if architecture.startswith("gfx") else "sm"
    table = _EIGHT_BITS[family] if plan.precision == "8bit" else _FLOAT32 if q.element_size() == 4 else _HALF[family]
    tiling = _launch_settings(table[power_of_two(max(q.shape[3], v.shape[3]), 64)])[plan.launch % LAUNCH_SETTINGS]
    q_block, k_block = plan.block_size
    if q_block < q.shape[2]:
        tiling = tiling._replace(queries=min(tiling.queries, power_of_two(q_block, 16)))
    if k_block >= k.shape[2] or k_block % tiling.keys == 0:
        return tiling
    return tiling._replace(keys=min(tiling.keys, _SMALLEST_PIECE), masked=k_block % _SMALLEST_PIECE != 0)


def hopper_tiling(k: torch.Tensor, plan: BlockPlan) -> Tiling:
    k_block = plan.block_size[1]
    keys = HOPPER_TILE if k_block >= k.shape[2] else math.gcd(k_block, HOPPER_TILE)
    stages = 4 if plan.precision == "8bit" else 2  # all that shared memory holds
    return Tiling(HOPPER_TILE, keys, 4, stages, HOPPER_TILE // keys, masked=keys < _SMALLEST_PIECE)


def run_count(k: torch.Tensor, plan: BlockPlan) -> int:
    return block_count(k.shape[2], FP8_RUN) if plan.precision == "8bit" and gpu.has_fp8(k.device) else 1
