"""Where protected and padded tokens go, and what that means for each block."""

import functools
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ordering import pad_flags
from mindsd_kit.kernels.planning.select import SELECT
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.orders import StaticOrder
from mindsd_kit.sparse.planning.request import PlanRequest

_FREE, _PROTECTED, _PROTECTED_PADDING, _PADDING = range(4)


def in_blocks(flags: torch.Tensor, block: int) -> torch.Tensor:
    """`[..., S]` as `[..., blocks, block]`, filled up with zeros."""
    pad = pad_flags if flags.dtype == torch.bool else F.pad
    return pad(flags, (0, -flags.shape[-1] % block)).unflatten(-1, (-1, block))


def add_blocks(
    request: PlanRequest, plan: BlockPlan, scores: torch.Tensor, share: Fraction, threshold: torch.Tensor | None = None
) -> BlockPlan:
    """The plan with the best `share` of each row's other blocks, and with those that reach its threshold."""
    mask = request.run(SELECT, scores, plan.block_mask, plan.key_lengths, plan.block_size[1], share, threshold)
    return replace(plan, block_mask=mask)


@dataclass(frozen=True)
class Arrangement:
    """One order for queries and keys: free tokens, then protected ones, then padding.

    Tensors are `[B or 1, 1, S]`, by position. A block is protected if any token in it is.
    """

    block_size: tuple[int, int]
    order: torch.Tensor
    protected: torch.Tensor
    real: torch.Tensor
    free_count: torch.Tensor  # [B or 1]
    lengths: torch.Tensor | None  # [B], if there is padding
    kinds: torch.Tensor | None  # [B or 1, 1, S], by token, where they can differ from call to call

    @staticmethod
    def of(request: PlanRequest, static: StaticOrder) -> "Arrangement":
        layout = request.layout
        if layout.protect is None and layout.key_mask is None:
            return _by_geometry(static, request.block_size)
        arguments = static, request.block_size, layout.protect, layout.key_mask, len(request.q)
        return _arrange(*arguments) if layout.pass_token is None else _for_pass(layout.pass_token, *arguments)

    @functools.cached_property
    @torch.inference_mode(False)
    def protected_plan(self) -> BlockPlan:
        """The plan that keeps only the protected rows and columns."""
        real = self._key_blocks(self.real)
        rows = in_blocks(self.protected, self.block_size[0]).any(dim=3, keepdim=True)
        mask = (rows & real) | self._key_blocks(self.real & self.protected)
        return BlockPlan(mask, self.block_size, self.order, self.order, self.lengths)

    def free_key_blocks(self) -> torch.Tensor:
        """The key blocks that a method chooses among, as `[B or 1, 1, 1, key blocks]`."""
        return self._key_blocks(self.real) & ~self._key_blocks(self.real & self.protected)

    def plan(self, chosen: torch.Tensor) -> BlockPlan:
        """The plan that keeps the `chosen` blocks, and the protected rows and columns on top."""
        plan = self.protected_plan
        return replace(plan, block_mask=plan.block_mask | (chosen & self._key_blocks(self.real)))

    def fit(self, order: torch.Tensor) -> torch.Tensor:
        """An earlier call's order, with each kind of token where it is here. If none has changed, it is the same."""
        if self.kinds is None:
            return order
        return order.gather(2, self.kinds.expand_as(order).gather(2, order).argsort(dim=2, stable=True))

    def _key_blocks(self, flags: torch.Tensor) -> torch.Tensor:
        return in_blocks(flags, self.block_size[1]).any(dim=3)[:, :, None]


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)  # The cached tensors may later meet autograd.
def _by_geometry(static: StaticOrder, block_size: tuple[int, int]) -> Arrangement:
    return replace(_arrange(static, block_size, None, None, 1), kinds=None)


@derived
def _for_pass(pass_token: torch.Tensor, *arguments: Any) -> Arrangement:
    return _arrange(*arguments)


def _arrange(
    static: StaticOrder,
    block_size: tuple[int, int],
    protect: torch.Tensor | None,
    key_mask: torch.Tensor | None,
    batch: int,
) -> Arrangement:
    protected = static.protected[None] if protect is None else static.protected | protect
    kinds = protected.half()  # Ascend sorts integers slowly.
    if key_mask is not None:
        kinds = torch.where(key_mask, kinds, _PADDING - kinds)
    in_order, positions = kinds[:, None, static.order].sort(dim=2, stable=True)
    is_protected = (in_order == _PROTECTED) | (in_order == _PROTECTED_PADDING)
    lengths = None if key_mask is None else key_mask.sum(dim=1).expand(batch)
    counts = (in_order == _FREE).sum(dim=(1, 2)), lengths
    return Arrangement(
        block_size, static.order[positions], is_protected, in_order <= _PROTECTED, *counts, kinds[:, None]
    )
