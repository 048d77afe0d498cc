"""Finds the token layout, the step and the layer inside diffusers models."""

from mindsd_kit.patching.api import patch, unpatch

__all__ = ["patch", "unpatch"]
