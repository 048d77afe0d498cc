"""Arrays as pictures that can be embedded in a page."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor

Palette = Sequence[str]  # colours at even steps from 0 to 1

GLOW = ("#0b0a14", "#4a1a6b", "#b5367a", "#f98e3c", "#fdf6bf")
WARM = ("#fff3d6", "#fdc06a", "#f0703f", "#b5284f", "#4a1140")
COOL = ("#e6f4f1", "#93d3cb", "#3a9fb5", "#25629b", "#1b2a5c")
INK = ("#eef1f6", "#2148b8")
_REDUCED_SIDE = 640


def colour(values: np.ndarray, palette: Palette) -> np.ndarray:
    """`[..., 3]` colours for values, both from 0 to 1."""
    stops = np.array([ImageColor.getrgb(name) for name in palette]) / 255
    positions = np.linspace(0, 1, len(stops))
    return np.stack([np.interp(np.nan_to_num(values, nan=1), positions, channel) for channel in stops.T], axis=-1)


def css_colour(value: float, palette: Palette) -> str:
    return "#" + bytes(_bytes(colour(np.array(value), palette))).hex()


def data_uri(pixels: np.ndarray, reduced: bool = False) -> str:
    """`[height, width, channels]` without loss, or else reduced and compressed."""
    image = Image.fromarray(_bytes(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))
    encoded, kind = io.BytesIO(), "png"
    if not reduced:
        image.save(encoded, kind)
    else:
        image, kind = image.convert("RGB"), "jpeg"
        image.thumbnail((_REDUCED_SIDE, _REDUCED_SIDE))
        image.save(encoded, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _bytes(values: np.ndarray) -> np.ndarray:
    return (values.clip(0, 1) * 255).round().astype(np.uint8)
