"""Runs a config's kernels on made-up tensors, so that compilation and first-use checks are over before a request."""

import logging
import time
from typing import NamedTuple

import torch

from mindsd_kit.backends.dense import dense_attention
from mindsd_kit.backends.first_use import Sampler
from mindsd_kit.config import Config
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.runtime import schedule
from mindsd_kit.runtime.engine import Engine
from mindsd_kit.runtime.schedule import Layer, Settings

logger = logging.getLogger("mindsd_kit")

# Enough blocks that some are skipped. Kernels are not specialised on the length.
_LAYOUT = TokenLayout((Span(16), Span.of_grid((5, 16, 16))))
_DENSE_TOKENS = 128


class Shape(NamedTuple):
    """What a kernel is compiled and checked for."""

    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The type in which SDPA would take a tensor, here and now."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on and dtype.is_floating_point and dtype.itemsize < 8 else dtype


@torch.no_grad()
def warm_up(config: Config, shape: Shape, model: str | None = None) -> None:
    """Make each kind of call that `config` has for `model`, or for any model, on an engine of its own."""
    started, device = time.perf_counter(), shape.device
    draw = Sampler(device, autocast_dtype(shape.dtype, device))
    q, k, v = draw.send(*(draw.normal(1, _LAYOUT.length, shape.heads, shape.head_size) for _ in range(3)))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # stored as projections are: Triton specialises on strides
    engine, scale = Engine(config.model_copy(update={"min_tokens": 0})), shape.head_size**-0.5

    accelerators = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(accelerators, device_type="cuda"):  # A registered method may draw numbers.
        for number, settings in enumerate(_sparse_settings(config, model)):
            engine.attend(q, k, v, _LAYOUT, Layer(model or "transformer", number, None), settings, scale)
    q, k, v = (x[:, :, :_DENSE_TOKENS] for x in (q, k, v))
    dense_attention(q, k, v, scale, **engine.dense_options())
    logger.info(
        "warmed up %d heads of size %d in %s on %s in %.2f s",
        *(shape.heads, shape.head_size, q.dtype, device, time.perf_counter() - started),
    )


def _sparse_settings(config: Config, model: str | None) -> list[Settings]:
    """One for each method and set of options. The sparsity changes a plan, but not the kernel that runs it."""
    rules = [rule for rule in config.rules if model is None or rule.model in (None, model)]
    found: list[Settings] = []
    for chosen in ([], *([rule] for rule in rules)):
        settings = schedule.apply_rules(config, chosen)
        if settings.method != "dense" and all(settings._replace(sparsity=x.sparsity) != x for x in found):
            found.append(settings)
    return found
