"""The inputs of every method."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeVar

import torch

from mindsd_kit.kernels.dispatch import Route
from mindsd_kit.kernels.ordering import floor_divide
from mindsd_kit.layout import TokenLayout

Count = TypeVar("Count", int, torch.Tensor)


class Earlier(NamedTuple):
    """What an earlier call on the same grid made, for a later one to use instead of making it again."""

    orders: tuple[torch.Tensor, torch.Tensor] | None = None  # of queries and keys, by content
    thresholds: torch.Tensor | None = None  # as the plan's
    key_metric: torch.Tensor | None = None  # the one that made the order of the keys


@dataclass(frozen=True)
class PlanRequest:
    q: torch.Tensor  # BNSD, in the model's order
    k: torch.Tensor
    layout: TokenLayout
    sparsity: float
    block_size: tuple[int, int]
    scale: float
    v: torch.Tensor | None = None
    max_error: float | None = None  # needs `v`
    earlier: Earlier = field(default_factory=Earlier)
    summary_size: int = 32
    run: Route = field(default_factory=Route)

    @property
    def kept_share(self) -> Fraction:
        """1 − sparsity, exactly, and never quite 0. In floats, 10 · (1 − 0.7) would round up to 4."""
        return max(1 - Fraction(self.sparsity).limit_denominator(10**6), Fraction(1, 10**9))

    def blocks_to_keep(self, unprotected: Count) -> Count:
        """The kept share of `unprotected`, rounded up."""
        kept = self.kept_share
        scaled = unprotected * kept.numerator + kept.denominator - 1
        return scaled // kept.denominator if isinstance(scaled, int) else floor_divide(scaled, kept.denominator)
