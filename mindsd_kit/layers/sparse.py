"""Self-attention over a token grid, with the blocks chosen by a method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from mindsd_kit import arguments
from mindsd_kit.config.schema import PRECISIONS
from mindsd_kit.kernels.attention.kernels import choose_attention, working_precision
from mindsd_kit.kernels.dense import sdpa_path
from mindsd_kit.kernels.dense.execute import padded_dense_attention
from mindsd_kit.kernels.dispatch import KernelFault, Route, announce_fallback, refuse_reference
from mindsd_kit.kernels.profile.records import CallClass
from mindsd_kit.layers.tensor_layouts import from_bnsd, heads_first
from mindsd_kit.sparse.methods.table import check_settings, plan_blocks
from mindsd_kit.sparse.payoff import judge
from mindsd_kit.sparse.planning.completion import execute_within
from mindsd_kit.sparse.schedule import Settings


def sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    grid: Sequence[int],
    sparsity: float = 0.8,
    method: str = "auto",
    options: Mapping[str, object] | None = None,
    max_error: float | None = None,
    text_len: int = 0,
    text_position: str = "first",
    key_mask: torch.Tensor | None = None,
    protect: torch.Tensor | None = None,
    scale: float | None = None,
    layout: str = "BNSD",
    backend: str = "auto",
    precision: str = "full",
) -> torch.Tensor:
    """Self-attention that skips the key blocks that matter least. Tokens go in and come out in the model's order.

    Args:
        q, k, v: in `layout`, BNSD or BSND. `k` and `v` may have fewer heads than `q`.
        grid: (frames, height, width) or (height, width) of the image or video tokens, the last varying fastest.
        sparsity: the share of unprotected key blocks that each query block skips.
        method, options: how blocks are chosen, and that method's own settings.
        max_error: a limit on each head's estimated relative error. A head that would exceed it skips less
            than `sparsity`, or nothing.
        text_len, text_position: text tokens before (`first`) or after (`last`) the grid. They stay exact.
        key_mask: bool `[B, S]`, False for padding.
        protect: bool `[B, S]`, True for further tokens that stay exact, as queries and as keys.
        scale: multiplies the logits. None means `D ** -0.5`.
        backend: `auto` may fall back, with a warning: on an accelerator, to dense attention. A named back end
            runs or raises.
        precision: `full`, `8bit`, or `auto`, which is 8 bits where those are measured to be faster. `8bit` runs or
            raises.
    """
    q, k, v = heads_first(q, k, v, layout)
    arguments.check_backend(backend)
    arguments.check_choice("precision", precision, PRECISIONS)
    tokens = arguments.token_layout(q, k, grid, text_len, text_position, key_mask, protect)
    scale = arguments.softmax_scale(scale, q.shape[3])
    check_settings(method, options, sparsity, max_error)

    def attend() -> torch.Tensor:
        asked = Settings(method, options or {}, sparsity, max_error)
        call = CallClass.of(backend, q, key_mask is not None, sdpa_path(q.device))
        verdict = judge(call, q.shape[2], asked, precision)
        settled = "full" if verdict.precision == "full" else working_precision(precision, backend, q, k, v)
        route = Route(backend, announce_fallback if q.is_cpu else refuse_reference)
        try:
            kernel, fallback = choose_attention(backend, q, k, v, settled)
            if fallback:
                route.on_fallback(fallback)
            settings = method, q, k, tokens, sparsity, verdict.applied_to(asked).options, scale
            plan = plan_blocks(*settings, v=v, max_error=max_error, precision=settled, **route._asdict())
            plan = replace(plan, launch=verdict.launch * (settled == verdict.precision))
            executing = backend if q.is_cpu else kernel.backend
            return execute_within(max_error, q, k, v, plan, scale, executing, route, tokens.first_grid()[1])[0]
        except KernelFault as fault:
            if backend != "auto":
                raise
            announce_fallback(fault.fallback)
        return padded_dense_attention(q, k, v, scale, key_mask)

    # Planning has hundreds of small steps, which would take long to compile for each length.
    return from_bnsd(torch.compiler.disable(attend)() if torch.compiler.is_compiling() else attend(), layout)
