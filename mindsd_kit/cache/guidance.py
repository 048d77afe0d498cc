"""Finds out by least squares how a pipeline has mixed the denoiser's outputs into the one that its scheduler gets.

Every pipeline has its own guidance, slicing and rescaling there, and the guidance scale may change at any step.
"""

from typing import Any, NamedTuple

import torch

from mindsd_kit.cache.tensors import per_sample, sampled, slope, tensors_in

_MOST_BRANCHES = 4  # More outputs than that are tiles or windows.
_ROUNDING = 1e-9  # of an output's squared norm


class Mix(NamedTuple):
    """Each tensor has a row for each sample."""

    of_latents: torch.Tensor  # not 0 where the pipeline converts the output itself, as from a clean sample to a flow
    of_branches: list[torch.Tensor]
    branches: list[torch.Tensor]  # samples of their values
    unexplained: torch.Tensor  # the squared norm of the rest, which is from rounding or from nonlinear guidance


def branches_in(outputs: list[Any], latents: torch.Tensor) -> list[torch.Tensor]:
    """A step's outputs as one tensor for each guidance branch, shaped like the latents."""
    rows: list[torch.Tensor] = []
    for x in tensors_in(outputs):
        if x.ndim == latents.ndim and all(a >= b for a, b in zip(x.shape[1:], latents.shape[1:], strict=True)):
            rows.append(x[(slice(None), *map(slice, latents.shape[1:]))])  # without variances or reference tokens
        elif x.numel() % latents[0].numel() == 0:
            rows.append(x.reshape(-1, *latents.shape[1:]))
    count, left_over = divmod(sum(map(len, rows)), len(latents))
    if left_over or not 0 < count <= _MOST_BRANCHES:
        return []
    if any(len(x) % len(latents) for x in rows):  # Z-Image returns a list of samples.
        rows = [torch.cat(rows)]
    return [branch.to(latents.device) for x in rows for branch in x.split(len(latents))]


def find_mix(guided: torch.Tensor, branches: list[torch.Tensor], latents: torch.Tensor) -> Mix:
    target, *columns = (sampled(x, len(latents)) for x in (guided, *branches, latents))
    rounding = _ROUNDING * _size(columns[0])
    (*of_branches, of_latents), rest = _fit(target, columns, rounding)
    of_latents = torch.where(_size(rest) < 0.1 * _size(target), of_latents, 0)  # Most pipelines convert nothing.
    return Mix(of_latents, of_branches, columns[:-1], _size(rest) + rounding)


def change_of_guidance(branches: list[torch.Tensor], was: Mix, now: Mix) -> torch.Tensor | None:
    """What a step's guided output would have gained, had its branches been mixed as in `now`."""
    if not branches or len(branches) != len(now.branches):
        return None
    # A pipeline that converts the output also scales it with the noise level, so there only proportions count.
    ratio = sum(was.of_branches) / sum(now.of_branches)
    converts = torch.maximum(was.of_latents.abs(), now.of_latents.abs()) > 0.1
    proportions, gains = (
        [new * factor - old for old, new in zip(was.of_branches, now.of_branches, strict=True)]
        for factor in (ratio, torch.where(converts, ratio, 1))
    )
    # New proportions must stand out at both steps from what the fits leave open. The slow drift of rescaled guidance
    # is better interpolated, but CFG-Zero* begins with a weight of 0.
    shown = [_size(sum(map(torch.mul, proportions, mix.branches))) for mix in (was, now)]
    is_real = (torch.minimum(*shown) > was.unexplained + now.unexplained) | (~converts & (ratio == 0))
    change = torch.zeros_like(branches[0], dtype=torch.float32)
    for branch, gain in zip(branches, gains, strict=True):
        change.addcmul_(branch, per_sample(torch.where(is_real, gain, 0), branch))
    return change


def _size(x: Any) -> torch.Tensor:
    return x.square().sum(1, keepdim=True)


def _fit(
    target: torch.Tensor, columns: list[torch.Tensor], rounding: torch.Tensor
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The columns' weights, and the rest. Gram-Schmidt holds up where branches are nearly equal, and never waits."""
    if not columns:
        return [], target
    first, *others = columns
    weight, *overlaps = (slope(x, first, rounding) for x in (target, *others))
    others = [x - by * first for x, by in zip(others, overlaps, strict=True)]
    weights, rest = _fit(target - weight * first, others, rounding)
    return [weight - sum(map(torch.mul, weights, overlaps)), *weights], rest
