"""The swap of RoPE.

Each of these processors rotates Q and K straight after their norms. So it is given no tables, and a stand-in for its
module whose norms also rotate. That works under every attention back end, and on one rank's share of the tokens.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.tokenwise.rope import ROPE
from mindsd_kit.patching.features.fused_layers.swap import Swap, counted, is_active, stock_name

Tables = tuple[torch.Tensor, torch.Tensor]  # cos and sin, [S, D]
Rows = Callable[[int], Tables]  # from the number of tokens that a norm returns, their tables

_WAN_POSITION = 3  # of `rotary_emb`, which its blocks pass by position


def _wan(tables: Tables) -> tuple[Rows, None]:
    return lambda _: tables, None


def _flux(tables: Tables) -> tuple[Rows, Rows]:
    """Text comes first. A single-stream block has no norms for it, and takes all rows."""
    cos, sin = tables
    return lambda n: (cos[-n:], sin[-n:]), lambda n: (cos[:n], sin[:n])


def _hunyuan(tables: Tables) -> tuple[Rows, None]:
    """Text comes last, and is not rotated."""
    cos, sin = tables

    @functools.cache
    def rows(n: int) -> Tables:
        text = (0, 0, 0, n - len(cos))
        return tables if n == len(cos) else (F.pad(cos, text, value=1), F.pad(sin, text))

    return rows, None


def _qwen(turns: Tables) -> tuple[Rows, Rows]:
    """The image and the text each have a complex number for each pair."""

    def spread(turn: torch.Tensor) -> Tables:
        parts = torch.view_as_real(turn).movedim(-1, 0)
        cos, sin = torch.stack([parts, parts], dim=-1).flatten(-2)
        return cos, sin

    image, text = map(spread, turns)
    return lambda _: image, lambda _: text


# By processor: the rows for `norm_q` and `norm_k`, and for `norm_added_q` and `norm_added_k`.
_PROCESSORS: dict[str | None, Callable[[Any], tuple[Rows, Rows | None]]] = {
    "WanAttnProcessor": _wan,
    "FluxAttnProcessor": _flux,
    "HunyuanVideoAttnProcessor2_0": _hunyuan,
    "QwenDoubleStreamAttnProcessor2_0": _qwen,
}


def _is_known(module: Any) -> bool:
    has_norms = all(getattr(module, name, None) is not None for name in ("norm_q", "norm_k"))
    return (
        has_norms and stock_name(module) is not None and stock_name(getattr(module, "processor", None)) in _PROCESSORS
    )


def _attention_modules(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return filter(_is_known, model.modules())


def _methods(base: Any) -> dict[str, Any]:
    inherited = base.forward

    @functools.wraps(inherited)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An adapter may have replaced the processor since.
        if not is_active(self, args[0] if args else kwargs["hidden_states"]) or not _is_known(self):
            return inherited(self, *args, **kwargs)
        processor = stock_name(self.processor)
        if processor == "WanAttnProcessor" and len(args) > _WAN_POSITION:
            tables, args = args[_WAN_POSITION], args[:_WAN_POSITION]
        else:
            tables = kwargs.pop("rotary_emb" if processor == "WanAttnProcessor" else "image_rotary_emb", None)
        return inherited(self if tables is None else _rotating(self, *_PROCESSORS[processor](tables)), *args, **kwargs)

    return {"forward": forward}


def _rotating(module: Any, own_rows: Rows, added_rows: Rows | None) -> Any:
    rotate, stand_in = counted(module, ROTARY.name, ROPE), copy.copy(module)

    def norm_and_rotate(norm: torch.nn.Module, rows: Rows, x: torch.Tensor) -> torch.Tensor:
        normed = norm(x)
        cos, sin = (table.to(x.device).reshape(1, x.shape[1], 1, -1) for table in rows(x.shape[1]))
        return rotate(normed.reshape(*x.shape[:2], -1, cos.shape[3]), cos, sin, True).reshape(x.shape)

    for prefix, rows in (("norm_", own_rows), ("norm_added_", added_rows)):
        for name in (f"{prefix}q", f"{prefix}k"):
            if rows is not None and (norm := getattr(module, name, None)) is not None:
                vars(stand_in)[name] = functools.partial(norm_and_rotate, norm, rows)
    return stand_in


def _warm_up(module: Any, like: dict[str, Any], head_size: int, on_fallback: Callable[[str], None]) -> object:
    x = torch.ones(1, 1, 1, head_size, **like)
    return ROPE(x, x, x, True, on_fallback=on_fallback)


ROTARY = Swap("RoPE", _attention_modules, _methods, _warm_up)
