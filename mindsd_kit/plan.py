"""The block plan: what a sparse method makes, and a back end executes."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from mindsd_kit.derived import derived
from mindsd_kit.errors import ArgumentError


def block_count(tokens: int, block: int) -> int:
    return (tokens + block - 1) // block


@dataclass(frozen=True)
class BlockPlan:
    """Which key blocks each query block attends. Blocks are cut from the tokens after ordering.

    The batch and head axes of the mask and the orders may have length 1, to be shared.
    """

    block_mask: torch.Tensor  # bool [B, N, query blocks, key blocks]
    block_size: tuple[int, int]
    query_order: torch.Tensor | None = None  # int32 or int64 [B, N, Sq]: the token at each position
    key_order: torch.Tensor | None = None  # the same, [B, key heads, Sk]
    key_lengths: torch.Tensor | None = None  # int64 [B]: ordered keys past this are padding
    # If not 0, each group of this many keys in a skipped block acts as one key: its mean key and mean value,
    # with log(count) added to the logit. Back ends compute the means.
    summary_size: int = 0
    precision: str = "full"  # or "8bit": INT8 QKᵀ, and FP8 PV where the device has it
    launch: int = 0  # which of the kernel's launch settings runs it
    # Float32 [B, key heads, summaries], added to their logits: unlike keys weigh more than their mean suggests.
    summary_gain: torch.Tensor | None = None
    key_metric: torch.Tensor | None = None  # under which the keys were ranked; for later calls
    # The rest is for an error limit. The last three are known only after the call.
    thresholds: torch.Tensor | None = None  # [B, N, query blocks, 1]: the priority from which a block is kept
    row_distances: torch.Tensor | None = None  # [B, N, Sq or more], by position: squared, from the block's mean query
    exact_rows: int = 0  # the query rows that every head computed exactly
    added_rows: torch.Tensor | None = None  # float32 [B, N]: how many more each head needed
    error: torch.Tensor | None = None  # [B, N]: the estimated relative error

    def check_fits(self, q: torch.Tensor, k: torch.Tensor) -> None:
        """Raise unless the plan has the shapes, types and device that `q` and `k` call for."""
        (batch, heads, q_len, _), (_, key_heads, k_len, _) = q.shape, k.shape
        q_block, k_block = self.block_size
        if min(q_block, k_block) < 1 or self.summary_size < 0 or k_block % (self.summary_size or 1):
            raise ArgumentError(
                f"block_size={self.block_size} must be positive, and summary_size={self.summary_size} must divide it"
            )
        blocks = (block_count(q_len, q_block), block_count(k_len, k_block))
        for name, dtype, shared_axes, own_axes in (
            ("block_mask", torch.bool, (batch, heads), blocks),
            ("query_order", torch.int64, (batch, heads), (q_len,)),
            ("key_order", torch.int64, (batch, key_heads), (k_len,)),
            ("key_lengths", torch.int64, (), (batch,)),
            ("summary_gain", torch.float32, (), (batch, key_heads, block_count(k_len, self.summary_size or k_block))),
        ):
            tensor = getattr(self, name)
            if tensor is None:
                continue
            is_short_order = name.endswith("order") and tensor.dtype == torch.int32
            if (tensor.dtype != dtype and not is_short_order) or tensor.device != q.device:
                raise ArgumentError(f"{name} is {tensor.dtype} on {tensor.device}; make it {dtype} on {q.device}")
            leading, trailing = tensor.shape[: len(shared_axes)], tensor.shape[len(shared_axes) :]
            if trailing != own_axes or any(n != 1 and n != full for n, full in zip(leading, shared_axes, strict=True)):
                expected = ", ".join([*(f"{n} or 1" for n in shared_axes), *map(str, own_axes)])
                raise ArgumentError(
                    f"{name} has shape {list(tensor.shape)}, but {q_len} queries and {k_len} keys "
                    f"in blocks of {q_block}×{k_block} need [{expected}]"
                )

    def to(self, device: torch.device | str) -> "BlockPlan":
        moved: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        return replace(self, **moved)

    def with_long_orders(self) -> "BlockPlan":
        query_order, key_order = (None if x is None else x.long() for x in (self.query_order, self.key_order))
        return replace(self, query_order=query_order, key_order=key_order)

    def dense_for(self, samples: list[int], q: torch.Tensor) -> "BlockPlan":
        """The plan in which these samples keep every block."""
        mask = self.block_mask.expand(*q.shape[:2], -1, -1).clone()
        for sample in samples:
            mask[sample].fill_(True)
        return replace(self, block_mask=mask)

    def orders(self, q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The query order and the key order, spelled out where they are the model's."""

        def spelled(order: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
            return torch.arange(x.shape[2], device=x.device)[None, None] if order is None else order

        return spelled(self.query_order, q), spelled(self.key_order, k)

    def lengths(self, k: torch.Tensor) -> torch.Tensor:
        """`[B]`: the keys that are not padding."""
        return torch.full((len(k),), k.shape[2], device=k.device) if self.key_lengths is None else self.key_lengths

    def keys_per(self, size: int, k: torch.Tensor) -> torch.Tensor:
        """`[B, groups]`: how many keys in each group of `size` are not padding."""
        return (self.lengths(k)[:, None] - torch.arange(0, k.shape[2], size, device=k.device)).clamp(0, size)

    def work(self, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        """Query-key pairs that the plan computes, and that dense attention would, as a tensor on the device."""
        return self.work_by_sample(q, k).sum(dim=0)

    def work_by_sample(self, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        """The same for each sample, `[B, 2]`."""
        sizes = (q.shape[1], q.shape[2]), k.shape[2], self.block_size, self.summary_size, self.exact_rows, q.device
        per_block, per_row, base = _pairs(self.key_lengths, *sizes)
        attending = self.block_mask.expand(*q.shape[:2], -1, -1).sum(dim=1, dtype=torch.int32)
        if self.added_rows is not None:
            base = base + self.added_rows.sum(dim=1, keepdim=True, dtype=torch.int64) * per_row
        return base + (attending[:, None] * per_block).sum(dim=(2, 3))


@derived
def _pairs(
    lengths: torch.Tensor | None,
    heads_and_queries: tuple[int, int],
    k_len: int,
    block_size: tuple[int, int],
    summary_size: int,
    exact_rows: int,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The pairs of each kept block, of an exact row, and the rest. Axis 1 is the plan and dense attention."""
    (heads, q_len), (q_block, k_block) = heads_and_queries, block_size
    queries = torch.arange(q_len, 0, -q_block, device=device).clamp(max=q_block)
    starts = torch.arange(0, k_len, k_block, device=device)[None]
    keys = ((k_len if lengths is None else lengths[:, None]) - starts).clamp(0, k_block)
    summaries = (keys.int() + summary_size - 1) // summary_size if summary_size else 0 * keys
    base = torch.stack([q_len * summaries.long() + exact_rows * keys, q_len * keys], dim=1).sum(dim=2) * heads
    per_block = queries[:, None] * torch.stack([keys - summaries, 0 * keys], dim=1)[:, :, None]
    return per_block, torch.stack([keys, 0 * keys], dim=1).sum(dim=2), base
