"""Moments in plain torch."""

from typing import NamedTuple

import torch

from mindsd_kit.kernels.parts import in_parts, ordered_slices, slice_length


class Moments(NamedTuple):
    """In float32. Padding does not count, and has the distance 0."""

    means: torch.Tensor  # [B, N, groups, D]
    variances: torch.Tensor  # [B, N, groups]: the mean of the distances
    distances: torch.Tensor  # [B, N, groups, group]: squared, from the group's mean, under the metric

    @classmethod
    def of(cls, means: torch.Tensor, distances: torch.Tensor, lengths: torch.Tensor | None, tokens: int) -> "Moments":
        counts = group_counts(lengths, tokens, distances.shape[3], means.device)
        return cls(means, distances.sum(dim=3) / counts.clamp(min=1), distances)


def group_counts(lengths: torch.Tensor | None, tokens: int, group: int, device: torch.device) -> torch.Tensor:
    """`[B or 1, 1, groups]`: how many tokens of each group are not padding."""
    starts = torch.arange(0, tokens, group, device=device)[None, None]
    return ((tokens if lengths is None else lengths[:, None, None]) - starts).clamp(0, group)


def moments(
    x: torch.Tensor, order: torch.Tensor, lengths: torch.Tensor | None, group: int, metric: torch.Tensor | None
) -> Moments:
    def of_part(
        x: torch.Tensor, order: torch.Tensor, length: torch.Tensor | None, metric: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        means, distances = [], []
        for rows, real in ordered_slices(x, order, length, group, slice_length(x, group)):
            means.append(rows.mean(dim=2) if real is None else rows.sum(dim=2) / real.sum(dim=1).clamp(min=1))
            rows -= means[-1][:, :, None]
            weighted = rows if metric is None else (rows.flatten(1, 2) @ metric[0]).view_as(rows)
            squares = weighted.mul_(rows).sum(dim=3)
            distances.append(squares if real is None else squares * real[..., 0])
        return torch.cat(means, dim=1)[None], torch.cat(distances, dim=1)[None]

    means, distances = in_parts(of_part, (x, order, lengths, metric), x.shape[1], x.shape[2] * x.shape[3])
    return Moments.of(means, distances, lengths, x.shape[2])
