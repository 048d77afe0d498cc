"""`SparseAttention`: a config, applied to a model that calls attention itself."""

from collections.abc import Sequence
from typing import Any

import torch

from mindsd_kit.backends.dense import padded_dense_attention
from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, ConfigError, brief
from mindsd_kit.layers import arguments
from mindsd_kit.layers.tensor_layouts import from_bnsd, heads_first
from mindsd_kit.runtime.engine import Engine
from mindsd_kit.runtime.report import Report
from mindsd_kit.runtime.schedule import Layer


class SparseAttention:
    """Self-attention that is dense or sparse as a config says. One instance serves all layers of a model.

    Args:
        config: a preset name, a YAML path, a dict or a Config. None means the `balanced` preset.
        overrides: config keys that replace the config's.
    """

    def __init__(self, config: ConfigSource = None, **overrides: Any) -> None:
        self._engine = Engine(load_config(config, **overrides))
        if self.config.cache is not None or self.config.ulysses > 1:
            raise ConfigError(
                "`cache` and `ulysses` set up a diffusers pipeline, so only patch() takes them; remove them"
            )

    @property
    def config(self) -> Config:
        return self._engine.config

    def set_step(self, i: int, total: int) -> None:
        """Call once before each denoising step. Step 0, an earlier step or another total starts a new report."""
        self._engine.set_step(i, total)

    def report(self) -> Report:
        """The latest generation."""
        return self._engine.report()

    @torch.compiler.disable
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        grid: Sequence[int],
        layer: int,
        num_layers: int | None = None,
        model: str = "transformer",
        text_len: int = 0,
        text_position: str = "first",
        key_mask: torch.Tensor | None = None,
        protect: torch.Tensor | None = None,
        scale: float | None = None,
        layout: str = "BNSD",
    ) -> torch.Tensor:
        """Attention for one layer. Other arguments are as for `layers.sparse_attention`.

        Args:
            layer: the layer's number, from 0.
            num_layers: needed only if the config selects layers by percentage.
            model: the name that the `model` key of a rule selects.
        """
        q, k, v = heads_first(q, k, v, layout)
        tokens = arguments.token_layout(q, k, grid, text_len, text_position, key_mask, protect)
        scale = arguments.softmax_scale(scale, q.shape[3])
        layer = arguments.integer("layer", layer, 0)
        if num_layers is not None and layer >= arguments.integer("num_layers", num_layers, 1):
            raise ArgumentError(f"layer={layer} must be below num_layers={num_layers}; layers count from 0")
        if not isinstance(model, str):
            raise ArgumentTypeError(f"model={brief(model)} must be a name, such as 'transformer'")

        position = Layer(model.lower(), layer, num_layers)
        settings = self._engine.settings(position, tokens.length, q.device)
        out = self._engine.attend(q, k, v, tokens, position, settings, scale) if settings else None
        if out is None:
            out = padded_dense_attention(q, k, v, scale, key_mask, **self._engine.dense_options())
        return from_bnsd(out, layout)
