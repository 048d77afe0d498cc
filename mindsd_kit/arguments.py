"""Argument checks that the operators share."""

import math
import numbers
from collections.abc import Sequence

import torch

from mindsd_kit.config.schema import BACKEND_NAMES
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief, suggest
from mindsd_kit.layout import Span, TokenLayout


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name}={brief(value)} is not supported; {suggest(value, choices)}")


def check_backend(backend: str) -> None:
    check_choice("backend", backend, BACKEND_NAMES)


def check_tensor(name: str, value: object, ndim: int | None = None, axes: str = "") -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if ndim is not None and value.ndim != ndim:
        raise ArgumentError(f"{name} has shape {list(value.shape)}; it needs {ndim} axes, {axes}")


def check_indices(name: str, value: torch.Tensor, ndim: int, axes: str) -> None:
    check_tensor(name, value, ndim, axes)
    if value.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"{name} is {value.dtype}; make it torch.int32 or torch.int64")


def is_autocasting(device_type: str) -> bool:
    # torch 2.9 cannot trace the question whether a device has autocast.
    has_it = device_type != "meta" if torch.compiler.is_compiling() else torch.amp.is_autocast_available(device_type)
    return has_it and torch.is_autocast_enabled(device_type)


def under_autocast(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Mixed dtypes, cast as autocast casts them for SDPA. Tensors that agree keep their precision."""
    device = tensors[0].device.type
    if all(x.dtype == tensors[0].dtype for x in tensors) or not is_autocasting(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name}={brief(value)} must be True or False")


def is_integer(value: object) -> bool:
    # A tuple, because torch 2.9 cannot compile a union here.
    return isinstance(value, (numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def integer(name: str, value: int, minimum: int) -> int:
    if not is_integer(value) or value < minimum:
        raise ArgumentError(f"{name}={brief(value)} must be a whole number, {minimum} or more")
    return value if isinstance(value, torch.SymInt) else int(value)


def integers(name: str, values: Sequence[int], counts: Sequence[int], form: str) -> tuple[int, ...]:
    """A tuple of positive integers, with one of the allowed lengths."""
    if (
        not isinstance(values, Sequence)
        or len(values) not in counts
        or not all(is_integer(n) and n > 0 for n in values)
    ):
        raise ArgumentError(f"{name}={brief(values)} must be {form}, in positive whole numbers")
    return tuple(integer(name, n, 1) for n in values)


def block_shape(name: str, block_size: Sequence[int], q_len: int, k_len: int) -> tuple[int, int]:
    """Block sizes, cut to the sequence: larger blocks would mean the same."""
    q_block, k_block = integers(name, block_size, [2], "(queries, keys)")
    return min(q_block, max(q_len, 1)), min(k_block, max(k_len, 1))


def share(name: str, value: float, example: float = 0.8) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value <= 1:
        raise ArgumentError(f"{name}={brief(value)} must be a number from 0 to 1; for {example:.0%} pass {example}")
    return float(value)


def softmax_scale(scale: float | None, head_size: int) -> float:
    if scale is None:
        return head_size**-0.5
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real) or not -math.inf < scale < math.inf:
        raise ArgumentError(f"scale={brief(scale)} must be a finite number, or None for head size ** -0.5")
    return float(scale)


def token_layout(
    q: torch.Tensor,
    k: torch.Tensor,
    grid: Sequence[int],
    text_len: int = 0,
    text_position: str = "first",
    key_mask: torch.Tensor | None = None,
    protect: torch.Tensor | None = None,
) -> TokenLayout:
    """The layout that the public arguments describe, checked against BNSD `q` and `k`."""
    *_, frames, height, width = 1, *integers("grid", grid, [2, 3], "(frames, height, width) or (height, width)")
    visual = Span.of_grid((frames, height, width))
    text = [Span(int(text_len))] if integer("text_len", text_len, 0) else []
    check_choice("text_position", text_position, ("first", "last"))
    tokens = visual.length + text_len
    if q.shape[2] != tokens or k.shape[2] != tokens:
        raise ArgumentError(
            f"grid={tuple(grid)} and text_len={text_len} make {tokens} tokens, but q has {q.shape[2]} and k has "
            f"{k.shape[2]}; check them and `layout`. For lengths that differ, use block_sparse_attention"
        )
    for name, flags in (("key_mask", key_mask), ("protect", protect)):
        if flags is None:
            continue
        check_tensor(name, flags, 2, "[batch, tokens]")
        if flags.dtype != torch.bool or flags.device != q.device:
            raise ArgumentError(f"{name} is {flags.dtype} on {flags.device}; make it torch.bool on {q.device}")
        if flags.shape[0] not in (1, q.shape[0]) or flags.shape[1] != tokens:
            raise ArgumentError(f"{name} has shape {list(flags.shape)}; it needs [{q.shape[0]} or 1, {tokens}]")
    return TokenLayout((*text, visual) if text_position == "first" else (visual, *text), key_mask, protect)
