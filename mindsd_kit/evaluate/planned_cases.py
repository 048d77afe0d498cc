"""The precision cases of the default method, the error limit and 8 bits. They are long enough to fill a pipeline."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from mindsd_kit import layers
from mindsd_kit.evaluate import float64
from mindsd_kit.evaluate.cases import ALL_BACKENDS, CaseResult, PrecisionCase
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.layers.attention_module import SparseAttention
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.methods.table import plan_blocks

Result = TypeVar("Result")

_GRID, _TEXT, _TOKENS, _SIZE = (5, 13, 15), 32, 1007, 128
_KINDS = 30
_MAX_ERROR = 0.05
_LIMIT_IN_8_BITS = 0.04
_LONGEST_VIDEO = 118_800


@contextlib.contextmanager
def waiting_forbidden() -> Iterator[None]:
    """Inside, torch raises where the host would wait for a GPU."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _without_waiting(call: Callable[[], Result], draw: SeededTensors, backend: str) -> Result:
    if backend != "triton" or draw.device.type != "cuda":
        return call()
    call()  # First-use checks do wait.
    with waiting_forbidden():
        return call()


def _clustered(draw: SeededTensors, tokens: int, sharpness: float) -> list[torch.Tensor]:
    """Scattered tokens of a few kinds, each drawn to its own. Two samples, and two heads that share their keys."""
    kinds = draw.order(2, 1, tokens, _KINDS)[..., :1]
    keys, values = (draw.normal(2, 1, _KINDS, _SIZE).take_along_dim(kinds, dim=2) for _ in range(2))
    q, k, v = (x + 0.5 * draw.normal(*x.shape) for x in (keys.expand(-1, 2, -1, -1), keys, values))
    return [q * sharpness, k, v]


def _real_keys(tokens: int) -> torch.Tensor:
    return torch.arange(tokens) < torch.tensor([[tokens], [tokens - 21]])


def _adaptive(draw: SeededTensors, layout: str, backend: str, precision: str) -> CaseResult:
    """Against the same plan in float64, so any plan passes that is executed rightly."""
    qkv, scale = _clustered(draw, _TOKENS, 0.25), _SIZE**-0.5
    q, k, v, real = draw.send(*qkv, _real_keys(_TOKENS))
    tokens = TokenLayout((Span.of_grid(_GRID), Span(_TEXT)), key_mask=real)

    def call() -> tuple[torch.Tensor, BlockPlan]:
        plan = plan_blocks("adaptive", q, k, tokens, 0.6, None, scale, v=v, backend=backend, precision=precision)
        return execute(q, k, v, plan, scale, backend)[0], plan

    result, plan = _without_waiting(call, draw, backend)
    expected = float64.planned_attention(qkv[0], qkv[1], qkv[2], plan.to("cpu"))
    return CaseResult(result, expected, limit=_LIMIT_IN_8_BITS if precision == "8bit" else None)


def _limited(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    """Against dense attention, at a sparsity that alone would miss the limit: one call measures, the next reuses."""
    qkv, real = _clustered(draw, _TOKENS, 1.0), _real_keys(_TOKENS)
    q, k, v, key_mask = draw.send(*qkv, real)
    settings = {"method": "adaptive", "sparsity": 0.95, "max_error": _MAX_ERROR, "options": {"reuse_steps": 2}}

    def two_branches() -> torch.Tensor:
        attention = SparseAttention({**settings, "min_tokens": 0, "dense_first_steps": 0, "backend": backend})
        attention.set_step(0, 4)
        call = functools.partial(attention.__call__, grid=_GRID, layer=0, text_len=_TEXT, text_position="last")
        return torch.stack([call(q, k, v, key_mask=key_mask) for _ in range(2)])

    expected = float64.attention(qkv[0], qkv[1], qkv[2], real[:, None, None]).expand(2, -1, -1, -1, -1)
    return CaseResult(_without_waiting(two_branches, draw, backend), expected, limit=_MAX_ERROR)


def _dense_in_8_bits(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    """A GPU's sums of FP8 products drift, which shows only over very many keys with like values."""
    tokens = _LONGEST_VIDEO if backend == "triton" and draw.device.type == "cuda" else _TOKENS
    (q, k, v), allowed = _clustered(draw, tokens, 0.125), _real_keys(tokens)[:, None, None]
    *inputs, mask = draw.send(q := q[:, :, :40], k, v, allowed)
    call = functools.partial(layers.fused_attention, *inputs, mask=mask, backend=backend, precision="8bit")
    return CaseResult(
        _without_waiting(call, draw, backend), float64.attention(q, k, v, allowed), limit=_LIMIT_IN_8_BITS
    )


_WITH_8_BITS = ("reference", "triton")
PLANNED_CASES = (
    PrecisionCase("sparse_attention, adaptive", "BNSD", functools.partial(_adaptive, precision="full"), ALL_BACKENDS),
    PrecisionCase("sparse_attention, max_error", "BNSD", _limited, ALL_BACKENDS),
    PrecisionCase("sparse_attention, 8 bits", "BNSD", functools.partial(_adaptive, precision="8bit"), _WITH_8_BITS),
    PrecisionCase("fused_attention, 8 bits", "BNSD", _dense_in_8_bits, _WITH_8_BITS),
)
