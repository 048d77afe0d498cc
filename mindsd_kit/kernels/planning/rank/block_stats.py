"""The block statistics of a call: the means and spreads of its queries, keys and values in a plan's blocks."""

import functools
from dataclasses import dataclass

import torch

from mindsd_kit.kernels.dispatch import REFERENCE, Route
from mindsd_kit.kernels.planning.moments import MOMENTS, Moments
from mindsd_kit.plan import BlockPlan


@dataclass(frozen=True)
class BlockStats:
    """Moments are computed when they are first asked for, since a kernel may rank from a sample of its own."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor | None
    plan: BlockPlan
    key_metric: torch.Tensor | None  # under it, the variance of a group of keys is that of its logits
    run: Route

    @property
    def group(self) -> int:
        return self.plan.summary_size or self.plan.block_size[1]

    @functools.cached_property
    def queries(self) -> Moments:
        """By block. Padded queries come last too, so the keys' lengths serve."""
        order = self.plan.orders(self.q, self.k)[0]
        return self.run(MOMENTS, self.q, order, self.plan.key_lengths, self.plan.block_size[0], None)

    @functools.cached_property
    def keys(self) -> Moments:
        return self._by_group(self.k, self.key_metric)

    @functools.cached_property
    def values(self) -> Moments | None:
        return None if self.v is None else self._by_group(self.v, None)

    def to(self, device: torch.device) -> "BlockStats":
        """A copy whose moments are the reference's."""
        v, key_metric = (None if x is None else x.to(device) for x in (self.v, self.key_metric))
        return BlockStats(self.q.to(device), self.k.to(device), v, self.plan.to(device), key_metric, Route(REFERENCE))

    def _by_group(self, x: torch.Tensor, metric: torch.Tensor | None) -> Moments:
        return self.run(MOMENTS, x, self.plan.orders(self.q, self.k)[1], self.plan.key_lengths, self.group, metric)
