"""Sparsity configs: their schema, their presets and their YAML form. Nothing here imports torch."""

from mindsd_kit.config.loading import ConfigSource, load_config
from mindsd_kit.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
