"""Which query rows every call computes exactly, by their rank in a head's list of rows from the riskiest down.

The first ranks are all taken. The others are cut into stretches that grow with the rank, and the first row of each
stretch is drawn to stand for all of it. So the sample is densest just where the exact rows end.
"""

import itertools

import torch

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ordering import constant

MOST_DRAWN = 128


def row_counts(tokens: int) -> tuple[int, int]:
    """How many rows are exact for their risk, and how many are drawn."""
    # At 32,760 tokens, all of them fit three tiles of 128.
    risky = max(tokens // 128, min(tokens // 64 + 16, 80, tokens // 2))
    return risky, min(MOST_DRAWN // 2 if tokens < 8192 else MOST_DRAWN, tokens - risky)


@constant
def rank_bounds(tokens: int, device: torch.device) -> torch.Tensor:
    """Int32 `[1 + rows]`: `tokens`, and then the falling ranks of the exact rows. So the drawn rows come first."""
    risky, drawn = row_counts(tokens)
    growth = (tokens / max(risky, 1)) ** (1 / drawn)
    starts = itertools.accumulate(range(1, drawn), lambda last, i: max(last + 1, int(risky * growth**i)), initial=risky)
    bounds = [*range(risky), *starts, tokens]
    return torch.tensor(bounds[::-1], dtype=torch.int32, device="cpu").to(device, non_blocking=True)


@derived
def row_weights(lengths: torch.Tensor | None, tokens: int, device: torch.device) -> torch.Tensor:
    """Float32 `[B or 1, 1, rows]`: how many real rows each exact row stands for, itself included."""
    bounds = rank_bounds(tokens, device).float()[None, None]
    bounds = bounds if lengths is None else bounds.minimum(lengths.float()[:, None, None])
    return bounds[..., :-1] - bounds[..., 1:]


@constant
def reaches(tokens: int, device: torch.device) -> torch.Tensor:
    """Float32 `[rows]`: how many rows must be exact if this one errs too much. The ranking is not to be trusted far."""
    counts = rank_bounds(tokens, device)[1:].float() + 1
    return (counts * 1.25 + (counts * 0.75).clamp(max=tokens // 32)).ceil().clamp(max=tokens)
