"""Block-mask generators."""

from mindsd_kit.layers.masks.methods import generate

__all__ = ["generate"]
