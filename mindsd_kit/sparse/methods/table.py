"""The table of methods."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import torch

from mindsd_kit import arguments
from mindsd_kit.config.options import OPTION_READERS, keyword_options, read_options
from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.kernels.attention.kernels import traits_for
from mindsd_kit.kernels.dispatch import Route, announce_fallback
from mindsd_kit.layout import TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.methods import ada_bsa, adaptive, dense, rainfusion, rainfusion_v1, registered, window
from mindsd_kit.sparse.methods.record import Method
from mindsd_kit.sparse.planning.error_limit import choose_blocks
from mindsd_kit.sparse.planning.request import Earlier, PlanRequest

METHODS = {
    "auto": adaptive.ADAPTIVE,  # sparse/payoff.py gives it the window order where only that pays
    "adaptive": adaptive.ADAPTIVE,
    "rainfusion": Method(rainfusion.plan),
    "rainfusion_v1": Method(rainfusion_v1.plan),
    "window": Method(window.plan),
    "ada_bsa": Method(ada_bsa.plan),
    "dense": Method(dense.plan),
}
BUILT_IN = frozenset(METHODS)


def register(name: str, fn: registered.Generator) -> None:
    """Add a method, which `method=name` and configs can then use. Registering a name again replaces it.

    `fn(q, k, *, grid, block_size, sparsity, **options)` gets the grid's tokens, in BNSD and in the model's order.
    It returns a bool `[B or 1, N or 1, query blocks, key blocks]` mask. Text and protected tokens are kept on top.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_.-]{0,63}", name) or name in BUILT_IN:
        raise ArgumentError(
            f"name={brief(name)} must be up to 64 lower-case letters, digits and `_.-`, starting with a letter, "
            f"and none of: {', '.join(sorted(BUILT_IN))}"
        )
    OPTION_READERS[name] = keyword_options(fn)
    METHODS[name] = Method(functools.partial(registered.plan, name, fn))


def plan_blocks(
    method: str,
    q: torch.Tensor,
    k: torch.Tensor,
    layout: TokenLayout,
    sparsity: float,
    options: Mapping[str, object] | None,
    scale: float,
    block_size: Sequence[int] | None = None,
    *,
    v: torch.Tensor | None = None,
    max_error: float | None = None,
    backend: str = "auto",
    precision: str = "full",
    earlier: Earlier | None = None,
    on_fallback: Callable[[str], None] = announce_fallback,
) -> BlockPlan:
    """Run a method on checked BNSD tensors. Without a block size, one that ranks blocks takes the kernel's finest."""
    check_settings(method, options, sparsity, max_error)
    record, traits = METHODS[method], traits_for(backend, q.device, q.dtype, q.shape[2], precision)
    if block_size is None:
        block_size = traits.fine_blocks if record.uses_block_stats else (128, 128)
    request = PlanRequest(
        q.detach(),
        k.detach(),
        layout,
        float(sparsity),
        arguments.block_shape("block_size", block_size, q.shape[2], k.shape[2]),
        scale,
        None if v is None else v.detach(),
        None if max_error is None else float(max_error),
        earlier or Earlier(),
        traits.summary_size,
        Route(backend, on_fallback),
    )
    if q.numel() == 0:
        return replace(dense.plan(request, None), precision=precision)
    plan = record.plan(request, read_options(method, {} if options is None else options))
    if max_error is not None and not record.uses_block_stats:
        plan = choose_blocks(request, plan, Fraction(0))
    return replace(plan, precision=precision)


def check_settings(method: str, options: Mapping[str, object] | None, sparsity: float, max_error: float | None) -> None:
    arguments.check_choice("method", method, list(METHODS))
    read_options(method, {} if options is None else options)
    arguments.share("sparsity", sparsity)
    if max_error is not None:
        arguments.share("max_error", max_error, example=0.1)
