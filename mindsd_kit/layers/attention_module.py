"""`SparseAttention`: a config, applied to a model that calls attention itself."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from mindsd_kit import arguments
from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, ConfigError, brief
from mindsd_kit.kernels.dense.execute import padded_dense_attention
from mindsd_kit.layers.tensor_layouts import from_bnsd, heads_first
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.schedule import Layer
from mindsd_kit.sparse.warmup import Shape, autocast_dtype, warm_up


class SparseAttention:
    """Self-attention that is dense or sparse as a config says. One instance serves all layers of a model.

    Args:
        config: a preset name, a YAML path, a dict or a Config. None means the `balanced` preset.
        overrides: config keys that replace the config's.
    """

    def __init__(self, config: ConfigSource = None, **overrides: Any) -> None:
        self._engine = Engine(load_config(config, **overrides))
        config = self.config
        if "decode" in overrides and config.decode == "fast":
            raise ConfigError("decode: an attention layer has no VAE; remove it, or give it to patch(pipe)")
        is_parallel = config.ulysses > 1 or config.guidance_parallel or config.shard_weights
        if config.cache is not None or config.compile or is_parallel:
            raise ConfigError(
                "`cache`, `compile`, `ulysses`, `guidance_parallel` and `shard_weights` set up a diffusers pipeline, "
                "so only patch() takes them; remove them"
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

    def warmup(
        self, *, heads: int, head_size: int, dtype: torch.dtype, device: torch.device | str, tokens: int | None = None
    ) -> None:
        """Compile and check the kernels for such calls now. With `tokens`, also time them on an accelerator.

        The report, the step and torch's generator stay as they are.
        """
        if dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise ArgumentTypeError(f"dtype={brief(dtype)} must be torch.float32, float16, bfloat16 or float64")
        try:
            device = torch.empty(0, device=torch.device(device)).device
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise ArgumentError(f"device={brief(device)} cannot be used ({error}); pass that of the model") from None
        sizes = arguments.integer("heads", heads, 1), arguments.integer("head_size", head_size, 1)
        length = 0 if tokens is None else arguments.integer("tokens", tokens, 1)
        warm_up(self.config, Shape(*sizes, dtype, device, length))

    @torch.compiler.disable
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        grid: Sequence[int],
        layer: int,
        references: Sequence[Sequence[int]] = (),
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
            references: the grids of reference images, whose tokens follow the grid's. They are as sparse as
                those, unless `protect` marks them.
            num_layers: needed only if the config selects layers by percentage.
            model: the name that the `model` key of a rule selects.
        """
        q, k, v = (x.to(autocast_dtype(x.dtype, x.device)) if torch.is_tensor(x) else x for x in (q, k, v))
        q, k, v = heads_first(q, k, v, layout)
        tokens = _token_layout(q, k, grid, references, text_len, text_position, key_mask, protect)
        scale = arguments.softmax_scale(scale, q.shape[3])
        layer = arguments.integer("layer", layer, 0)
        if num_layers is not None and layer >= arguments.integer("num_layers", num_layers, 1):
            raise ArgumentError(f"layer={layer} must be below num_layers={num_layers}; layers count from 0")
        if not isinstance(model, str):
            raise ArgumentTypeError(f"model={brief(model)} must be a name, such as 'transformer'")

        position = Layer(model.lower(), layer, num_layers)
        return from_bnsd(attend_as_configured(self._engine, q, k, v, tokens, position, scale), layout)


def attend_as_configured(
    engine: Engine, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tokens: TokenLayout, layer: Layer, scale: float
) -> torch.Tensor:
    """One call on checked BNSD tensors, sparse or dense."""
    settings = engine.settings(layer, tokens.length, q.device)
    out = engine.attend(q, k, v, tokens, layer, settings, scale) if settings else None
    if out is None:
        out = engine.attend_dense(q, k, v, tokens.key_mask, scale)
    return padded_dense_attention(q, k, v, scale, tokens.key_mask, **engine.dense_options()) if out is None else out


def _token_layout(
    q: torch.Tensor,
    k: torch.Tensor,
    grid: Sequence[int],
    references: Sequence[Sequence[int]],
    text_len: int,
    text_position: str,
    key_mask: torch.Tensor | None,
    protect: torch.Tensor | None,
) -> TokenLayout:
    if not isinstance(references, list | tuple):
        raise ArgumentTypeError(f"references={brief(references)} must be a list of grids, such as [(32, 32)]")
    if not references:
        return arguments.token_layout(q, k, grid, text_len, text_position, key_mask, protect)
    visual_spans = [_grid_span("grid", grid), *(_grid_span(f"references[{i}]", x) for i, x in enumerate(references))]
    length = sum(span.length for span in visual_spans)
    if not q.shape[2] == k.shape[2] == length + arguments.integer("text_len", text_len, 0):
        raise ArgumentError(
            f"grid={tuple(grid)}, references={brief(references)} and text_len={text_len} make {length + text_len} "
            f"tokens, but q has {q.shape[2]} and k has {k.shape[2]}; check them and `layout`"
        )
    as_one = arguments.token_layout(q, k, (1, length), text_len, text_position, key_mask, protect)
    spans = tuple(part for span in as_one.spans for part in (visual_spans if span.grid else [span]))
    return dataclasses.replace(as_one, spans=spans)


def _grid_span(name: str, grid: Sequence[int]) -> Span:
    *_, frames, height, width = 1, *arguments.integers(name, grid, [2, 3], "(frames, height, width) or (height, width)")
    return Span.of_grid((frames, height, width))
