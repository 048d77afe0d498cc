"""The Triton attention kernels, for CUDA and ROCm. Triton itself is imported on first use."""

import functools
import os
from typing import Any

import torch

from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.attention.case import ragged_plans
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.attention.triton.settings import HOPPER_TILE, LAUNCH_SETTINGS, hopper_tiling
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.plan import BlockPlan

GLUON_VARIABLE = "MINDSD_GLUON"  # The Gluon kernel runs only if this is 1: a form of it has stalled once.
_MAX_HEAD_SIZE = 256
_PORTABLE_BLOCKS, _HOPPER_BLOCKS = (128, 64), (128, 32)


def _attend(*call: Any, **options: Any) -> None:
    from mindsd_kit.kernels.attention.triton.launch import attend

    attend(*call, **options)


def _portable_refusal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> str | None:
    size = max(q.shape[3], v.shape[3])
    return gpu.refusal(q) or (
        f"it takes head sizes up to {_MAX_HEAD_SIZE}, not {size}" if size > _MAX_HEAD_SIZE else None
    )


def _uses_hopper(device: torch.device, dtype: torch.dtype | None) -> bool:
    is_compiled = device.type == "meta" or not gpu.interpreted()
    wanted = os.environ.get(GLUON_VARIABLE) == "1" and dtype != torch.float32
    return wanted and is_compiled and gpu.architecture(device) == "sm_90"


def _hopper_refusal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, *_: object) -> str | None:
    if not _uses_hopper(q.device, q.dtype):
        return f"it needs a half type on sm_90, and {GLUON_VARIABLE}=1"
    if not q.shape[3] == v.shape[3] in (64, 128) or q.stride(3) != 1 or k.numel() >= 2**31:
        return "it takes contiguous heads of 64 or 128, and fewer than 2**31 elements of keys"
    if hopper_tiling(k, plan).masked or (plan.block_size[0] < q.shape[2] and plan.block_size[0] % HOPPER_TILE):
        return "it takes query blocks in multiples of 128, and key blocks in multiples of 32"
    return gpu.refusal(q)


def _traits(
    device: torch.device | None, dtype: torch.dtype | None, tokens: float, precision: str, on_hopper: bool = False
) -> Traits | None:
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if on_hopper:
        return Traits(_HOPPER_BLOCKS) if _uses_hopper(device, dtype) else None
    return Traits(_PORTABLE_BLOCKS, launch_settings=LAUNCH_SETTINGS)


HOPPER = Kernel(
    "the Gluon kernel",
    "triton",
    functools.partial(_attend, on_hopper=True),
    _hopper_refusal,
    functools.partial(ragged_plans, fine_blocks=_HOPPER_BLOCKS),
    functools.partial(_traits, on_hopper=True),
)
PORTABLE = Kernel(
    "the Triton kernel",
    "triton",
    _attend,
    _portable_refusal,
    functools.partial(ragged_plans, fine_blocks=_PORTABLE_BLOCKS),
    _traits,
)
KERNELS = [HOPPER, PORTABLE]
