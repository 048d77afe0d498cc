"""Reads the pictures and videos that a pipeline is given."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageOps, ImageSequence

from mindsd_kit.errors import ArgumentError

logger = logging.getLogger("mindsd_kit.notes")

MAX_VIDEO_PIXELS = 2 * 10**9
_UNREADABLE = (OSError, ValueError, Image.DecompressionBombError)


class Video(NamedTuple):
    frames: list[Image.Image]
    fps: float | None  # A folder and a still picture have none.


def read_image(path: Path, label: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return _as_rgb(image, f"{label} {path}")
    except _UNREADABLE as error:
        raise ArgumentError(f"{label} {path} cannot be read ({error}); give a picture such as a PNG or JPEG") from None


def read_video(path: Path, label: str, most: int) -> Video:
    """The first frames of a video, an animation or a folder of pictures. A picture is a video of one frame."""
    kept, pixels = [], 0
    try:
        with _opened(path, label) as (frames, fps):
            for frame in itertools.islice(frames, most):
                kept.append(frame)
                if (pixels := pixels + frame.width * frame.height) > MAX_VIDEO_PIXELS:
                    break
    except ArgumentError:
        raise
    except (*_UNREADABLE, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1:]  # ffmpeg's whole log comes before it.
        raise ArgumentError(
            f"{label} {path} cannot be read ({''.join(reason)}); give a video such as an MP4, or a folder of pictures"
        ) from None
    if pixels > MAX_VIDEO_PIXELS:
        raise ArgumentError(f"{label} {path} is over the limit of {MAX_VIDEO_PIXELS:,} pixels; shorten or shrink it")
    if len({frame.size for frame in kept}) != 1:
        problem = "frames of different sizes" if kept else "no frames"
        raise ArgumentError(f"{label} {path} has {problem}; give a video, or a folder of pictures of one size")
    return Video(kept, fps if fps and len(kept) > 1 else None)


def pictures_in(folder: Path) -> list[Path]:
    """In the order of the numbers in their names, so that 2 comes before 10."""
    files = (file for file in folder.iterdir() if _is_picture(file) and not file.name.startswith("."))
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file.name.lower()))


def _is_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN.keys() - {"MPEG"}


@contextlib.contextmanager
def _opened(path: Path, label: str) -> Iterator[tuple[Iterator[Image.Image], float | None]]:
    if path.is_dir():
        yield (read_image(file, label) for file in pictures_in(path)), None
    elif _is_picture(path):
        with Image.open(path) as image:
            image.load()  # A WebP tells its frame's duration only then.
            fps = 1000 / image.info["duration"] if image.info.get("duration") else None
            yield (_as_rgb(frame, f"{label} {path}") for frame in ImageSequence.Iterator(image)), fps
    else:
        # Absolute, so that ffmpeg never reads the name as an option or a protocol; and a playlist stays on the disk.
        name = str(path.resolve(strict=True))
        reader = imageio_ffmpeg.read_frames(name, input_params=["-protocol_whitelist", "file"])
        with contextlib.closing(reader):
            facts = next(reader)
            yield (Image.frombytes("RGB", facts["size"], data) for data in reader), facts.get("fps")


def _as_rgb(image: Image.Image, label: str) -> Image.Image:
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        tones = np.nan_to_num(np.asarray(upright, dtype=np.float32))
        # These modes do not say what white is. Floats from 0 to 1 may overshoot a little.
        whites = [65535] if upright.mode.startswith("I;16") else [1, 255, 65535][upright.mode == "I" :]
        white = next((white for white in whites if tones.max() <= max(white, 4)), tones.max())
        upright = Image.fromarray((tones / white * 255).clip(0, 255).round().astype(np.uint8))
    if upright.has_transparency_data:
        upright = upright.convert("RGBA")
        if np.asarray(upright.getchannel("A")).min() < 255:
            logger.info(f"{label} is partly transparent, and goes onto white")
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    return upright.convert("RGB")
