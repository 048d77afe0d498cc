"""Listens to the sparse calls of a generation, and keeps their errors and small pictures of their masks."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from mindsd_kit.evaluate.spacing import spread
from mindsd_kit.kernels.ordering import without_autocast
from mindsd_kit.sparse.engine import SparseCall
from mindsd_kit.sparse.schedule import Layer

SAMPLE_ROWS = 256
_HEADS_PICTURED = 3
_PICTURE_SIDE = 256


@dataclass(frozen=True)
class Cell:
    """One layer at one step: means over its heads, samples and guidance branches."""

    layer: Layer
    step: int | None
    error: float
    work: float


@dataclass(frozen=True)
class MaskPicture:
    step: int | None
    head: int
    blocks: tuple[int, int]
    block_size: tuple[int, int]
    kept: float
    error: float
    density: np.ndarray  # the share of kept blocks under each pixel


class Inspector:
    """An `Engine.listener`. It is slow, so it belongs in a pass that is not timed."""

    def __init__(self) -> None:
        self.steps: int | None = None
        self.masks: dict[Layer, list[MaskPicture]] = {}  # of the sparse step nearest the middle
        self._distances: dict[Layer, float] = {}
        self._calls: defaultdict[tuple[Layer, int | None], list[tuple[float, float]]] = defaultdict(list)
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, call: SparseCall) -> None:
        errors = head_errors(call, _spread_rows(call.q.shape[2], self._generator))
        computed, dense = call.plan.work(call.q, call.k).tolist()
        step = call.step.number if call.step else None
        self._calls[call.layer, step].append((float(errors.mean()), computed / max(dense, 1)))
        if call.step:
            self.steps = max(self.steps or 0, call.step.total)
        distance = abs(call.step.number - call.step.total / 2) if call.step else 0
        if distance < self._distances.get(call.layer, np.inf):
            self._distances[call.layer] = distance
            self.masks[call.layer] = _mask_pictures(call, step, errors[0].tolist())

    def cells(self) -> list[Cell]:
        return [
            Cell(layer, step, *map(statistics.fmean, zip(*calls, strict=True)))
            for (layer, step), calls in self._calls.items()
        ]


def head_errors(call: SparseCall, rows: torch.Tensor) -> torch.Tensor:
    """`[B, N]`: ‖O − O_dense‖ / ‖O_dense‖ over the given query rows, padding left out."""
    (batch, heads), key_mask = call.q.shape[:2], call.layout.key_mask
    rows, group = rows.to(call.q.device), heads // call.k.shape[1]
    errors = []
    with torch.no_grad(), without_autocast(call.q.device):
        for sample in range(batch):
            real = slice(None) if key_mask is None else key_mask.expand(batch, -1)[sample]
            chosen = rows if isinstance(real, slice) else rows[real[rows]]
            for head in range(heads):  # One at a time, to bound the logits' memory.
                k, v = (x[sample, head // group][real].float() for x in (call.k, call.v))
                exact = (call.q[sample, head, chosen].float() @ k.T * call.scale).softmax(dim=1) @ v
                errors.append((call.out[sample, head, chosen] - exact).norm() / exact.norm().clamp(min=1e-30))
    return torch.stack(errors).view(batch, heads).cpu()


def _spread_rows(tokens: int, generator: torch.Generator) -> torch.Tensor:
    """One random row from each equal stretch. A fixed stride could hit the same column of every frame."""
    count = min(SAMPLE_ROWS, tokens)
    edges = torch.arange(count + 1, device="cpu") * tokens // count
    return edges[:-1] + torch.randint(tokens, (count,), generator=generator, device="cpu") % edges.diff()


def _mask_pictures(call: SparseCall, step: int | None, errors: list[float]) -> list[MaskPicture]:
    """Of the first sample's heads, from the one that keeps least to the one that keeps most."""
    masks = call.plan.block_mask[0].cpu().expand(len(errors), -1, -1)
    kept = [int(mask.count_nonzero()) / mask.numel() for mask in masks]
    _, rows, columns = masks.shape
    size = (min(rows, _PICTURE_SIDE), min(columns, _PICTURE_SIDE))
    pictures = []
    for head in spread(sorted(range(len(kept)), key=kept.__getitem__), _HEADS_PICTURED):
        density = F.adaptive_avg_pool2d(masks[head][None].float(), size)[0].numpy()
        pictures.append(
            MaskPicture(step, head, (rows, columns), call.plan.block_size, kept[head], errors[head], density)
        )
    return pictures
