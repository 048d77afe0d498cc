"""Runs calls of real models' sizes through the Ascend path, on meta tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.cost.counting import Counting
from benchmarks.cost.launch import Launch
from mindsd_kit.config import Config
from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dense.execute import dense_attention
from mindsd_kit.layers.attention_module import SparseAttention
from mindsd_kit.layout import Grid
from mindsd_kit.plan import block_count

_HEAD_SIZE, _BLOCK, _STEPS = 128, 128, 50


class Call(NamedTuple):
    """One sample's self-attention."""

    name: str
    grid: Grid
    heads: int
    text: int = 0  # tokens after the grid, under a padding mask

    @property
    def tokens(self) -> int:
        return math.prod(self.grid) + self.text

    def tensors(self) -> list[torch.Tensor]:
        """Q, K and V as models store them."""
        shape = (1, self.tokens, self.heads, _HEAD_SIZE)
        return [torch.empty(shape, dtype=torch.bfloat16, device="meta").transpose(1, 2) for _ in range(3)]

    def kept_share(self, sparsity: float) -> float:
        """A meta mask has no values, so this stands for it: the limit does not bind, and no text is padding."""
        blocks = block_count(self.tokens, _BLOCK)
        free = math.prod(self.grid) // _BLOCK if self.text else blocks
        return 1 - free * math.floor(sparsity * free) / blocks**2


CALLS = (
    Call("Wan 1.3B at 480p", (21, 30, 52), 12),
    Call("Wan 14B at 720p", (21, 45, 80), 40),
    Call("HunyuanVideo at 720p", (33, 45, 80), 24, text=256),
)


class _Library:
    """Stands in for torch_npu: each operator makes results of the right shapes, and records its launch."""

    def __init__(self, counting: Counting, kept_share: float) -> None:
        self._counting, self._kept_share = counting, kept_share

    def npu_block_sparse_attention(self, *arguments: Any, **_: object) -> tuple[torch.Tensor, ...]:
        q, k, v, mask, _block_shape = arguments
        results = torch.empty_like(q), q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
        self._record("npu_block_sparse_attention", self._kept_share * q.numel() * k.shape[2], q, k, v, mask, *results)
        # A second call adds the rows that the error limit needs. With none needed, each row gets one block.
        self._kept_share = _BLOCK / k.shape[2]
        return results

    def npu_fusion_attention(self, *arguments: Any, **named: Any) -> tuple[torch.Tensor, ...]:
        q, k, v, heads, layout = arguments
        axis = layout.index("S")
        statistics = (q.new_empty(len(q), heads, q.shape[axis], 8, dtype=torch.float32) for _ in range(2))
        results = torch.empty_like(q), *statistics
        masks = (x for x in named.values() if isinstance(x, torch.Tensor))
        padded_rows = block_count(q.shape[axis], _BLOCK) * _BLOCK / q.shape[axis]  # It works in whole tiles.
        self._record("npu_fusion_attention", padded_rows * q.numel() * k.shape[axis], q, k, v, *masks, *results)
        return results

    def _record(self, name: str, products: float, *tensors: torch.Tensor) -> None:
        self._counting.launches.append(Launch(name, sum(x.nbytes for x in tensors), round(4 * products), "attention"))


def count(run: Callable[[], object], kept_share: float = 1) -> Counting:
    counting = Counting()
    library = _Library(counting, kept_share)
    as_an_a2 = mock.patch.multiple(vendor, _library=lambda: library, why_elsewhere=lambda x: None)
    with torch.no_grad(), as_an_a2, counting:
        run()
    return counting


def count_dense(call: Call) -> Counting:
    """`npu_fusion_attention` alone, with no mask."""
    q, k, v = call.tensors()
    return count(lambda: dense_attention(q, k, v, _HEAD_SIZE**-0.5, "npu"))


class Sparse(NamedTuple):
    """A layer's calls in the middle of a generation."""

    fresh: Counting  # It plans anew.
    kept: Counting  # It has an earlier step's orders and budgets.
    first: Counting  # The same in a pass's first layer, which also reads the padding mask for the others.


def count_sparse(call: Call, config: Config) -> Sparse:
    attention, (q, k, v) = SparseAttention(config, backend="npu", min_tokens=0), call.tensors()
    text: dict[str, Any] = {}
    if call.text:
        real = torch.empty(1, call.tokens, dtype=torch.bool, device="meta")
        text = {"text_len": call.text, "text_position": "last", "key_mask": real}

    def of_layer(layer: int) -> Counting:
        kept_share = call.kept_share(config.sparsity)
        return count(lambda: attention(q, k, v, grid=call.grid, layer=layer, **text), kept_share)

    attention.set_step(_STEPS // 2, _STEPS)
    for _ in range(2):  # These also fill the caches of what depends on shapes alone.
        of_layer(0)
    fresh, kept = of_layer(1), of_layer(1)
    count(lambda: attention.set_step(_STEPS // 2 + 1, _STEPS))
    return Sparse(fresh, kept, of_layer(0))
