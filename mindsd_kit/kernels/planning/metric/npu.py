"""The metric on Ascend, for all heads at once."""

import torch

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend.packing import picked
from mindsd_kit.kernels.ordering import spread_positions
from mindsd_kit.kernels.planning.metric.reference import SAMPLES


def metric(
    x: torch.Tensor, order: torch.Tensor, count: torch.Tensor, heads: int, centred: bool, scale: float
) -> torch.Tensor:
    rows = picked(x, order, _positions(count)).float()
    if centred:
        rows -= rows.mean(dim=2, keepdim=True)
    rows = rows.view(len(x), heads, -1, x.shape[3])
    return (rows.mT @ rows).mul_(scale**2 / rows.shape[2]).nan_to_num_()


@derived
def _positions(count: torch.Tensor) -> torch.Tensor:
    return spread_positions(count[:, None, None], SAMPLES)
