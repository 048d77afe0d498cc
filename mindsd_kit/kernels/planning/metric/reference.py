"""The metric in plain torch."""

import torch

from mindsd_kit.kernels.ordering import reorder, spread_positions
from mindsd_kit.kernels.parts import in_parts

SAMPLES = 512


def metric(
    x: torch.Tensor, order: torch.Tensor, count: torch.Tensor, heads: int, centred: bool, scale: float
) -> torch.Tensor:
    pooled = x.shape[1] // heads

    def of_part(x: torch.Tensor, order: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        rows = reorder(x, order[:, :, spread_positions(count, SAMPLES)]).float() * scale
        if centred:
            rows -= rows.mean(dim=2, keepdim=True)
        rows = rows.unflatten(1, (-1, pooled)).flatten(2, 3)
        return (rows.mT @ rows / rows.shape[2]).nan_to_num()

    return in_parts(of_part, (x, order, count), heads, pooled * SAMPLES * x.shape[3])
