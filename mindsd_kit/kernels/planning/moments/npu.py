"""Moments on Ascend, for all heads at once. Only the means need float32, so the tokens stay in their dtype."""

import torch

from mindsd_kit.kernels.ascend.packing import clear_padding, group_counts, lengths_or, packed, padding_flags
from mindsd_kit.kernels.planning.moments.reference import Moments
from mindsd_kit.plan import block_count


def moments(
    x: torch.Tensor, order: torch.Tensor, lengths: torch.Tensor | None, group: int, metric: torch.Tensor | None
) -> Moments:
    tokens, padded = x.shape[2], block_count(x.shape[2], group) * group
    rows = clear_padding(packed([x], order, padded), tokens, lengths)[0].unflatten(2, (-1, group))
    lengths = lengths_or(tokens, lengths, x.device)
    counts = group_counts(lengths, tokens, group).clamp(min=1)
    means = rows.sum(dim=3, dtype=torch.float32).div_(counts)
    rows = rows.sub_(means.to(x.dtype)[:, :, :, None]).flatten(2, 3)
    if metric is None:
        distances = torch.linalg.vector_norm(rows, dim=3).float().square_()
    else:
        rows = rows.float()
        distances = (rows @ metric).mul_(rows).sum(dim=3)
    distances = distances.masked_fill_(padding_flags(lengths, padded)[..., 0], 0).unflatten(2, (-1, group))
    return Moments(means, distances.sum(dim=3).div_(counts[..., 0]), distances)
