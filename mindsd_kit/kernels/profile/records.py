"""What a profile is made of: classes of calls, and their timings."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, Field

from mindsd_kit.kernels.dispatch import preferred_backend
from mindsd_kit.kernels.first_use import SeededTensors

SHORTEST = 1024  # tokens of any class


class DensePath(NamedTuple):
    """The user's own dense attention, which ours is timed against."""

    name: str
    run: Callable[..., torch.Tensor]  # (q, k, v, scale, a key mask `[B, 1, 1, S]` or None), in BNSD


class CallClass(NamedTuple):
    """Calls that are alike enough to share their timings.

    The batch size is left out, so that a sample is treated the same whatever else is in its batch.
    """

    device: torch.device
    dtype: torch.dtype
    backend: str
    head_size: int
    tokens: int
    heads: int
    is_padded: bool
    dense: DensePath

    @classmethod
    def of(cls, backend: str, q: torch.Tensor, is_padded: bool, dense: DensePath) -> Self:
        _, heads, tokens, size = q.shape
        backend = preferred_backend(backend, q.device)
        return cls(q.device, q.dtype, backend, size, _bucket(tokens), _bucket(heads), is_padded, dense)

    def inputs(self, tokens: int, heads: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Q, K, V and a key mask `[1, S]`. The three overlap in one buffer, and are so alike that no limit binds."""
        rows = SeededTensors(self.device, self.dtype).normal(1, tokens + 2, 1, self.head_size).div_(4).add_(1)
        stored = rows.to(self.device).repeat(1, 1, heads, 1)
        q, k, v = (stored[:, first : first + tokens].transpose(1, 2) for first in range(3))
        return q, k, v, torch.arange(tokens, device=self.device)[None] < tokens - 77 if self.is_padded else None


def _bucket(count: int) -> int:
    """Rounded down to its three highest bits, so by less than a fifth."""
    shift = max(count.bit_length() - 3, 0)
    return count >> shift << shift


_Count = Annotated[int, Field(ge=1, le=2**24)]
_Positive = Annotated[float, Field(ge=1e-9, le=1e6)]
_Share = Annotated[float, Field(ge=0, le=1e6)]


class Timing(BaseModel):
    """A share is a time divided by the dense path's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tokens: _Count  # of the class
    heads: _Count
    is_steady: bool = Field(True, exclude=True)  # Only steady timings are stored.


class KernelTiming(Timing):
    """Of the attention kernel, in one precision."""

    timed_tokens: Annotated[int, Field(ge=SHORTEST, le=2**24, multiple_of=256)]
    timed_heads: _Count
    dense_seconds: _Positive  # of the dense path, at the timed size
    launch: Annotated[int, Field(ge=0, le=15)]  # the fastest launch setting
    whole: _Positive  # the share of a dense call on this kernel
    per_work: _Positive  # the share that a sparse call would add for all of the dense work

    def seconds_for(self, tokens: int, heads: int) -> float:
        """Of the dense path."""
        return self.dense_seconds * (tokens / self.timed_tokens) ** 2 * heads / self.timed_heads


class PlanningTiming(Timing):
    """Of one method: the share of a whole sparse call that does not grow with the blocks that it keeps."""

    anew: _Share
    kept: _Share  # with what an earlier step has left
