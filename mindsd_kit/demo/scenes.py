"""Generated training clips: shapes that cross a still, textured background at a steady speed."""

import torch
import torch.nn.functional as F

from mindsd_kit.demo.model import SIZE, embed_subjects
from mindsd_kit.demo.vocabulary import COLOURS, DIRECTIONS, MAX_SHAPES, SHAPES

# In units of half the picture's side.
_RADIUS = 0.3
_HALF_TRAVEL = 0.4


def random_scenes(batch: int, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Clips `[batch, 3, frames, SIZE, SIZE]` drawn at `positions` (see `coordinates`), and their text tokens."""
    colours = torch.rand(batch, len(COLOURS)).argsort(dim=1)[:, :MAX_SHAPES]
    shapes = torch.randint(len(SHAPES), (batch, MAX_SHAPES))
    directions = torch.randint(len(DIRECTIONS), (batch, MAX_SHAPES))
    present = torch.ones(batch, MAX_SHAPES)
    present[:, 1:] = torch.rand(batch, MAX_SHAPES - 1) < 0.6

    palette = torch.tensor(list(COLOURS.values()))
    headings = torch.tensor(list(DIRECTIONS.values()), dtype=torch.float32)
    clips = _background(batch).expand(-1, -1, positions.shape[1], -1, -1)
    for slot in range(MAX_SHAPES):
        cover = _cover(shapes[:, slot], headings[directions[:, slot]], positions) * present[:, slot].view(-1, 1, 1, 1)
        clips = torch.lerp(clips, palette[colours[:, slot]].view(-1, 3, 1, 1, 1), cover[:, None])
    return clips, embed_subjects(torch.stack([colours, shapes, directions], dim=-1)) * present[..., None]


def _background(batch: int) -> torch.Tensor:
    def blotches(channels: int, cells: int) -> torch.Tensor:
        return F.interpolate(torch.randn(batch, channels, cells, cells), size=SIZE, mode="bicubic")

    return (-0.35 + 0.06 * blotches(3, 4) + 0.12 * blotches(1, 16))[:, :, None]


def _cover(shapes: torch.Tensor, headings: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """How much of each pixel a shape covers, on a random path that stays inside the picture."""
    time, row, column = positions
    room = 0.95 - _RADIUS - _HALF_TRAVEL * headings.abs()
    midpoints = (torch.rand_like(headings) * 2 - 1) * room
    centres = midpoints[..., None, None, None] + _HALF_TRAVEL * headings[..., None, None, None] * time
    x, y = column - centres[:, 0], row - centres[:, 1]
    distances = torch.stack(
        [
            torch.hypot(x, y) - _RADIUS,
            torch.maximum(x.abs(), y.abs()) - 0.9 * _RADIUS,
            torch.maximum(0.866 * x.abs() - 0.5 * y, y) - 0.68 * _RADIUS,
        ]
    )
    return (0.5 - distances[shapes, torch.arange(len(shapes))] * SIZE / 3).clamp(0, 1)
