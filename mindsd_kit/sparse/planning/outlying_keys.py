"""Keeps a head's outlying keys together, so that they fill a few blocks that every query block then keeps.

Scattered among ordinary keys, each would spoil a summary, and only the rows that meet it would show that.
"""

import torch

from mindsd_kit.kernels.ordering import inverse
from mindsd_kit.kernels.planning.moments import MOMENTS
from mindsd_kit.sparse.planning.arrangement import Arrangement
from mindsd_kit.sparse.planning.request import PlanRequest

_FAR = 3.0  # times the mean squared distance from a group's mean
_HEAVY_TAIL = 0.4  # of all squared distance. Where the far keys have less, they are better off among their likes.


def merged_outliers(request: PlanRequest, tokens: Arrangement, key_metric: torch.Tensor, group: int) -> torch.Tensor:
    """The keys with all outliers moved to one ordinary point. Grouping keeps those together, however many they are."""
    k, counts = request.k, tokens.free_count.expand(len(request.k))
    moments = request.run(MOMENTS, k, tokens.order, counts, group, key_metric)
    distances = moments.distances.flatten(2).gather(2, inverse(tokens.order).long().expand(k.shape[:3]))
    shares = distances / distances.sum(dim=2, keepdim=True)
    far = shares * counts[:, None, None] > _FAR
    outlying = far & ((shares * far).sum(dim=2, keepdim=True) > _HEAVY_TAIL)
    if k.is_cpu and not outlying.any():  # Only a CPU can look without waiting.
        return k
    return torch.where(outlying[..., None], moments.means[:, :, :1].to(k.dtype), k)
