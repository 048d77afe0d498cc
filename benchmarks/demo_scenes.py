"""Generated training clips: a shape that crosses a still, textured background at a steady speed."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit.demo.model import FRAMES, HALF_TRAVEL, SIZE, embed_words, headings, moving_coordinates
from mindsd_kit.demo.vocabulary import ATTRIBUTES, COLOURS

_RADIUS = 0.34  # in units of half the picture's side


class Scenes(NamedTuple):
    steady: torch.Tensor  # [B, 3, frames, SIZE, SIZE]
    shaky: torch.Tensor  # the same, with the shape knocked off its path in each frame
    text: torch.Tensor
    coordinates: torch.Tensor


def random_scenes(frames: torch.Tensor, shake: torch.Tensor) -> Scenes:
    """The given frames of one new clip for each entry of `shake`, the deviation of its knocks."""
    batch = len(shake)
    words = torch.stack([torch.randint(len(group), (batch,)) for group in ATTRIBUTES], dim=1)
    coordinates = moving_coordinates(words, FRAMES, SIZE, SIZE)[:, :, frames]
    room = 0.97 - _RADIUS - HALF_TRAVEL * headings(words).abs()
    offsets = coordinates - ((torch.rand(batch, 2) * 2 - 1) * room)[..., None, None, None]
    # The knocks average to zero, so the steady path can be told from the shaky one.
    knocks = torch.randn(batch, 2, len(frames), 1, 1) * shake.view(-1, 1, 1, 1, 1)
    knocks -= knocks.mean(dim=2, keepdim=True)

    background, colour = _background(batch), torch.tensor(list(COLOURS.values()))[words[:, 0], :, None, None, None]
    steady, shaky = (torch.lerp(background, colour, _cover(words[:, 1], x)) for x in (offsets, offsets + knocks))
    return Scenes(steady, shaky, embed_words(words), coordinates)


def _background(batch: int) -> torch.Tensor:
    def blotches(channels: int, cells: int) -> torch.Tensor:
        return F.interpolate(torch.randn(batch, channels, cells, cells), size=SIZE, mode="bicubic")

    return (-0.35 + 0.06 * blotches(3, 4) + 0.12 * blotches(1, 16))[:, :, None]


def _cover(shapes: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """How much of each pixel a shape covers, from the pixel's offset from its centre."""
    x, y = offsets.unbind(dim=1)
    distances = torch.stack(
        [
            torch.hypot(x, y) - _RADIUS,
            torch.maximum(x.abs(), y.abs()) - 0.9 * _RADIUS,
            torch.maximum(0.866 * x.abs() - 0.5 * y, y) - 0.66 * _RADIUS,
        ]
    )
    return (0.5 - distances[shapes, torch.arange(len(shapes))] * SIZE / 3).clamp(0, 1)[:, None]
