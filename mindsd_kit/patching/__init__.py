"""Finds the token layout, the step and the layer inside diffusers models."""

from mindsd_kit.patching.api import patch, set_aside, unpatch

__all__ = ["patch", "set_aside", "unpatch"]
