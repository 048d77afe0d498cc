"""Block-mask generators, and converters between block masks and index lists."""

from mindsd_kit.layers.masks.generating import generate
from mindsd_kit.layers.masks.indices import from_indices, to_indices
from mindsd_kit.sparse.methods.table import register

__all__ = ["from_indices", "generate", "register", "to_indices"]
