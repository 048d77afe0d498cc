"""Runs a config's kernels on made-up tensors, so that compilation and first-use checks are over before a request."""

import logging
import math
import time
from typing import NamedTuple

import torch

from mindsd_kit.arguments import is_autocasting
from mindsd_kit.config import Config
from mindsd_kit.kernels.attention.kernels import choose_attention, traits_for
from mindsd_kit.kernels.dense.execute import MIN_PADDED_PAIRS, padded_dense_attention
from mindsd_kit.kernels.dispatch import preferred_backend
from mindsd_kit.kernels.first_use import Sampler
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse import schedule
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.methods.table import METHODS
from mindsd_kit.sparse.schedule import Layer, Settings, Step

logger = logging.getLogger("mindsd_kit")

# Enough blocks that some are skipped, with an even and an odd number of tokens.
_LAYOUTS = [TokenLayout((Span(text), Span.of_grid((5, 16, 16)))) for text in (16, 17)]
_DENSE_TOKENS = 128


class Shape(NamedTuple):
    """What a kernel is compiled and checked for."""

    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The type in which SDPA would take a tensor, here and now."""
    is_on = is_autocasting(device.type)
    return torch.get_autocast_dtype(device.type) if is_on and dtype.is_floating_point and dtype.itemsize < 8 else dtype


@torch.no_grad()
def warm_up(config: Config, shape: Shape, model: str | None = None) -> None:
    """Make each kind of call that `config` has for `model`, or for any model, on an engine of its own."""
    started, device = time.perf_counter(), shape.device
    draw = Sampler(device, autocast_dtype(shape.dtype, device))
    accelerators = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(accelerators, device_type="cuda"):  # A registered method may draw numbers.
        for precision in _precisions(config, _inputs(draw, shape, 1)[0]):
            engine = Engine(config.model_copy(update={"min_tokens": 0, "precision": precision}))
            engine.begin_pass(Step(0, 2), 0)
            _call_sparsely(engine, draw, shape, model)
            _call_densely(engine, draw, shape)
    logger.info(
        "warmed up %d heads of size %d in %s on %s in %.2f s",
        *(shape.heads, shape.head_size, draw.dtype, device, time.perf_counter() - started),
    )


def _inputs(draw: Sampler, shape: Shape, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    q, k, v = draw.send(*(draw.normal(1, tokens, shape.heads, shape.head_size) for _ in range(3)))
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # stored as projections are


def _precisions(config: Config, x: torch.Tensor) -> list[str]:
    """`auto` decides by the length, so it may need both."""
    if config.precision != "auto":
        return [config.precision]
    gains = traits_for(config.backend, x.device, x.dtype, math.inf, "8bit").gains_by_8bit
    return ["full", "8bit"] if gains and not choose_attention(config.backend, x, x, x, "8bit").fallback else ["full"]


def _call_sparsely(engine: Engine, draw: Sampler, shape: Shape, model: str | None) -> None:
    # Triton compiles anew for a stride that is no multiple of 16. With some head sizes, the length decides that.
    for layout in _LAYOUTS if shape.head_size % 16 else _LAYOUTS[:1]:
        q, k, v = _inputs(draw, shape, layout.length)
        for number, settings in enumerate(_sparse_settings(engine.config, model)):
            layer = Layer(model or "transformer", number, None)
            # Under an error limit, a second call takes another path, with what the first has left.
            for _ in range(1 if settings.max_error is None else 2):
                engine.attend(q, k, v, layout, layer, settings, shape.head_size**-0.5)


def _call_densely(engine: Engine, draw: Sampler, shape: Shape) -> None:
    """Plain and padded. On a GPU, a padded call has to be long enough to leave SDPA."""
    on_gpu = preferred_backend("auto", shape.device) == "triton"
    tokens = math.isqrt(MIN_PADDED_PAIRS // shape.heads) + 1 if on_gpu else _DENSE_TOKENS
    (q, k, v), scale = _inputs(draw, shape, tokens), shape.head_size**-0.5
    for key_mask in (None, torch.arange(tokens, device=shape.device)[None] > 0):
        if engine.attend_dense(q, k, v, key_mask, scale) is None:
            padded_dense_attention(q, k, v, scale, key_mask, **engine.dense_options())


def _sparse_settings(config: Config, model: str | None) -> list[Settings]:
    """One for each method and set of options, with or without an error limit. Their numbers change only the plan."""
    rules = [rule for rule in config.rules if model is None or rule.model in (None, model)]
    found: dict[tuple[str, str, bool], Settings] = {}
    for chosen in ([], *([rule] for rule in rules)):
        settings = schedule.apply_rules(config, chosen)
        for method in filter(None, (settings.method, METHODS[settings.method].when_long)):
            kind = method, repr(settings.options), settings.max_error is None
            found.setdefault(kind, settings._replace(method=method))
    return [settings for settings in found.values() if settings.method != "dense"]
