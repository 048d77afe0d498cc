"""The `ada_bsa` selection, row by row in float64. It shares no code with the package."""

import itertools
import math
from fractions import Fraction

import torch
import torch.nn.functional as F


def block_mask(q, k, sparsity=0.0, cdf_threshold=1.0, keep_sink=True, keep_recent=True, causal=False, block=128):
    logits = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT / math.sqrt(q.shape[3])
    logits = F.pad(logits, (0, -k.shape[2] % 8, 0, -q.shape[2] % 8))
    tiles = sum(logits[..., i::8, 7 - i :: 8] for i in range(8)) / 8
    if causal:
        tiles = tiles.masked_fill(torch.ones_like(tiles, dtype=torch.bool).triu(1), -math.inf)
    weights, side = tiles.softmax(dim=3), block // 8
    mask = torch.zeros(*q.shape[:2], math.ceil(q.shape[2] / block), math.ceil(k.shape[2] / block), dtype=torch.bool)
    for b, n, row in itertools.product(*map(range, mask.shape[:3])):
        visible = range(row + 1 if causal else mask.shape[3])
        kept = ({0} if keep_sink else set()) | ({row, visible[-1]} & set(visible) if keep_recent else set())
        strip = weights[b, n, row * side : (row + 1) * side]
        mass = {j: float(strip[:, j * side : (j + 1) * side].sum()) for j in visible if j not in kept}
        budget, reached = max(math.ceil((1 - Fraction(str(sparsity))) * len(mass)), 1), 0
        for j in sorted(mass, key=mass.get, reverse=True)[:budget]:
            kept.add(j)
            reached += mass[j]
            if cdf_threshold < 1 and reached >= cdf_threshold * sum(mass.values()):
                break
        mask[b, n, row, list(kept)] = True
    return mask
