"""Operators on tensors. Axes: B batch, N heads, S tokens, D head size, T packed tokens."""

from mindsd_kit.layers import masks
from mindsd_kit.layers.block_sparse import block_sparse_attention
from mindsd_kit.layers.sparse import sparse_attention

__all__ = ["block_sparse_attention", "masks", "sparse_attention"]
