"""Registering a model family. Unlike the rest of the public surface, this may change between releases."""

from mindsd_kit.models import Family, register_family

__all__ = ["Family", "register_family"]
