"""Cuts a planning operator's batch into parts, for the kernels that take one sample.

That bounds their memory, and a sample gets the same arithmetic, so the same plan, whatever else is in its batch.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import reorder, without_autocast


def elements_at_once(device: torch.device) -> int:
    """A CPU wants what its caches hold, and an accelerator wants few launches."""
    return 2**19 if device.type == "cpu" else 2**24


def in_parts(run: Callable[..., Any], tensors: tuple[Any, ...], heads: int, elements: int = 0) -> Any:
    """`run(*tensors)` for one sample at a time, and for a few of the `heads` if each takes so many `elements`.

    A tensor is None, `[B or 1]` or `[B or 1, a multiple of heads or 1, ...]`, and the first has the whole batch.
    `run` returns `[1, ...]` tensors, one or a tuple, with its heads on the next axis.
    """
    batch, device = len(tensors[0]), tensors[0].device
    step = max(4 * elements_at_once(device) // elements, 1) if elements else heads

    def part(x: Any, sample: int, first: int) -> Any:
        x = x if x is None or len(x) == 1 else x[sample, None]
        if x is None or x.ndim == 1 or x.shape[1] == 1:
            return x
        return x[:, first * x.shape[1] // heads : (first + step) * x.shape[1] // heads]

    def joined(pieces: Any) -> torch.Tensor:
        return torch.cat(pieces, dim=1)[0].unflatten(0, (batch, -1))

    with without_autocast(device):
        results = [run(*(part(x, i, first) for x in tensors)) for i in range(batch) for first in range(0, heads, step)]
    if len(results) == 1:
        return results[0]
    return tuple(map(joined, zip(*results, strict=True))) if isinstance(results[0], tuple) else joined(results)


def slice_length(x: torch.Tensor, group: int) -> int:
    """How many tokens to read at a time."""
    return max(elements_at_once(x.device) // (x.shape[1] * x.shape[3] * group), 1) * group


def ordered_slices(
    x: torch.Tensor, order: torch.Tensor, count: torch.Tensor | None, group: int, step: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """One sample's tokens in `order`, as float32 `[N, groups, group, D]`, `step` tokens at a time.

    Those past `count` are 0. A slice that may hold any comes with `[groups, group, 1]` flags, True for the others.
    """
    tokens = x.shape[2]
    for start in range(0, tokens, step):
        piece = order[:, :, start : start + step]
        missing = -piece.shape[2] % group
        rows = reorder(x, F.pad(piece.int(), (0, missing)) if missing else piece)[0].float().unflatten(1, (-1, group))
        if count is None and not missing:
            yield rows, None
            continue
        positions = torch.arange(start, start + rows.shape[1] * group, device=x.device).view(-1, group, 1)
        real = positions < (tokens if count is None else count)
        yield rows.masked_fill_(~real, 0), real
