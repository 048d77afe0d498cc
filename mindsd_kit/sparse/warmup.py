"""Runs a config's kernels on made-up tensors, so that compiling, checking and timing are over before a request."""

import logging
import time
from dataclasses import replace
from typing import NamedTuple

import torch

from mindsd_kit.arguments import is_autocasting
from mindsd_kit.config import Config
from mindsd_kit.kernels import profile
from mindsd_kit.kernels.attention.kernels import choose_attention
from mindsd_kit.kernels.attention.traits import MIN_ACCELERATED_TOKENS
from mindsd_kit.kernels.dense import sdpa_path
from mindsd_kit.kernels.dense.execute import Takeover, padded_dense_attention
from mindsd_kit.kernels.dispatch import preferred_backend
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.kernels.profile.records import SHORTEST, CallClass, DensePath
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse import schedule
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.payoff import in_window_order, may_use_windows
from mindsd_kit.sparse.schedule import Layer, Settings, Step

logger = logging.getLogger("mindsd_kit")

# Enough blocks that some are skipped, with an even and an odd number of tokens.
_LAYOUTS = [TokenLayout((Span(text), Span.of_grid((5, 16, 16)))) for text in (16, 17)]
_DENSE_TOKENS = 128


class Shape(NamedTuple):
    """What a kernel is compiled, checked and timed for."""

    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    tokens: int = 0  # 0 if the length is not known
    may_be_padded: bool = False
    dense: DensePath | None = None  # None is SDPA


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The type in which SDPA would take a tensor, here and now."""
    is_on = is_autocasting(device.type)
    return torch.get_autocast_dtype(device.type) if is_on and dtype.is_floating_point and dtype.itemsize < 8 else dtype


@torch.no_grad()
def warm_up(config: Config, shape: Shape, model: str | None = None) -> None:
    """Make each kind of call that `config` has for `model`, or for any model, on an engine of its own."""
    started, device = time.perf_counter(), shape.device
    draw = SeededTensors(device, autocast_dtype(shape.dtype, device))
    accelerators = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(accelerators, device_type="cuda"):  # A registered method may draw numbers.
        for precision in _precisions(config, _inputs(draw, shape, 1)[0]):
            engine = Engine(config.model_copy(update={"min_tokens": 0, "precision": precision}))
            engine.begin_pass(Step(0, 2), 0)
            _call_sparsely(engine, draw, shape, model)
            _call_densely(engine, draw, shape)
        if shape.tokens >= SHORTEST and profile.can_measure(device):
            _call_at_full_length(config, shape._replace(dtype=draw.dtype), model)
    logger.info(
        "warmed up %d heads of size %d in %s on %s in %.2f s",
        *(shape.heads, shape.head_size, draw.dtype, device, time.perf_counter() - started),
    )


def _inputs(draw: SeededTensors, shape: Shape, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    q, k, v = draw.send(*(draw.normal(1, tokens, shape.heads, shape.head_size) for _ in range(3)))
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # stored as projections are


def _precisions(config: Config, x: torch.Tensor) -> list[str]:
    """`auto` decides for each length, so it may need both."""
    if config.precision != "auto":
        return [config.precision]
    may_gain = config.backend != "reference" and x.element_size() == 2
    return ["full", "8bit"] if may_gain and not choose_attention("auto", x, x, x, "8bit").fallback else ["full"]


def _call_sparsely(engine: Engine, draw: SeededTensors, shape: Shape, model: str | None) -> None:
    # Triton compiles anew for a stride that is no multiple of 16. With some head sizes, the length decides that.
    for layout in _LAYOUTS if shape.head_size % 16 else _LAYOUTS[:1]:
        q, k, v = _inputs(draw, shape, layout.length)
        for number, settings in enumerate(_sparse_settings(engine.config, model)):
            layer = Layer(model or "transformer", number, None)
            # Under an error limit, a second call takes another path, with what the first has left.
            for _ in range(1 if settings.max_error is None else 2):
                engine.attend(q, k, v, layout, layer, settings, shape.head_size**-0.5)


def _call_densely(engine: Engine, draw: SeededTensors, shape: Shape) -> None:
    """Plain and padded. On a GPU, also on our kernel, which a longer call may be timed to gain by."""
    (q, k, v), scale = _inputs(draw, shape, _DENSE_TOKENS), shape.head_size**-0.5
    on_gpu = preferred_backend(engine.config.backend, shape.device) == "triton"
    for key_mask in (None, torch.arange(_DENSE_TOKENS, device=shape.device)[None] > 0):
        if engine.attend_dense(q, k, v, key_mask, scale) is None:
            ours = {"takeover": Takeover("full")} if on_gpu and not choose_attention("auto", q, k, v).fallback else {}
            padded_dense_attention(q, k, v, scale, key_mask, **engine.dense_options(), **ours)


def _call_at_full_length(config: Config, shape: Shape, model: str | None) -> None:
    """This takes the timings that the profile lacks, and checks the launch settings that it has picked."""
    is_long = shape.tokens >= (MIN_ACCELERATED_TOKENS if config.min_tokens == "auto" else config.min_tokens)
    engine = Engine(config.model_copy(update={"min_tokens": 0}))
    like = torch.empty((), dtype=shape.dtype, device=shape.device).expand(1, shape.heads, shape.tokens, shape.head_size)
    layout, scale = TokenLayout((Span.of_grid((1, 1, shape.tokens)),)), shape.head_size**-0.5
    for is_padded in {False, shape.may_be_padded}:
        call = CallClass.of(config.backend, like, is_padded, shape.dense or sdpa_path(shape.device))
        q, k, v, real = call.inputs(shape.tokens, shape.heads)
        engine.attend_dense(q, k, v, real, scale, shape.dense)
        for settings in _sparse_settings(config, model, with_windows=False) if is_long else ():
            engine.attend(q, k, v, replace(layout, key_mask=real), Layer("", 0, None), settings, scale, shape.dense)


def _sparse_settings(config: Config, model: str | None, with_windows: bool = True) -> list[Settings]:
    """One for each method and set of options, with or without an error limit. Their numbers change only the plan."""
    rules = [rule for rule in config.rules if model is None or rule.model in (None, model)]
    found = [schedule.apply_rules(config, chosen) for chosen in ([], *([rule] for rule in rules))]
    found += [in_window_order(settings) for settings in found if with_windows and may_use_windows(settings)]
    kinds = {(settings.method, repr(settings.options), settings.max_error is None): settings for settings in found}
    return [settings for settings in kinds.values() if settings.method != "dense"]
