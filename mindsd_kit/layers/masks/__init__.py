"""Block-mask generators, and converters between block masks and index lists."""

from mindsd_kit.layers.masks.indices import from_indices, to_indices
from mindsd_kit.layers.masks.methods import generate, register

__all__ = ["from_indices", "generate", "register", "to_indices"]
