"""Reads input images, and writes results whole or not at all."""

import itertools
import os
import tempfile
from pathlib import Path

import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageOps

from mindsd_kit.errors import ArgumentError

SUFFIXES = (".mp4", ".gif", ".png")
_STAGING_PREFIX = ".mindsd-"


def read_image(path: Path, label: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ArgumentError(f"{label} {path} cannot be read ({error}); give a picture such as a PNG or JPEG") from None


def unused_name(suffix: str) -> Path:
    names = (Path(f"mindsd-{number}{suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def check_output(path: Path, overwrite: bool) -> None:
    """Raise unless a result could be written to `path`."""
    if path.suffix.lower() not in SUFFIXES:
        raise ArgumentError(f"--output {path}: end the name with {', '.join(SUFFIXES)}")
    try:
        if not path.parent.is_dir():
            raise ArgumentError(f"--output {path}: there is no folder {path.parent}; create it first")
        if path.exists() and not path.is_file():
            raise ArgumentError(f"--output {path} is a folder or a device; name a file")
        if path.exists() and not overwrite:
            raise ArgumentError(f"--output {path} exists; choose another name, or add --overwrite")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ArgumentError(f"--output {path} cannot be written: {error.strerror}; choose another place") from None


def write_frames(frames: np.ndarray, path: Path, fps: float) -> None:
    """Write `[frames, height, width, 3]` values from 0 to 1. Several frames make an animated PNG or GIF."""
    pixels = (frames.clip(0, 1) * 255).round().astype(np.uint8)
    suffix, target = path.suffix.lower(), path.resolve()
    try:
        # The staged file has a plain name, so ffmpeg never reads the user's as an option or a protocol.
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=target.parent) as staging:
            staged = Path(staging, f"result{suffix}")
            (_write_mp4 if suffix == ".mp4" else _write_picture)(pixels, staged, fps)
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
            staged.replace(target)
    except OSError as error:
        raise ArgumentError(f"--output {path} could not be written: {error.strerror or error}") from None


def _write_picture(pixels: np.ndarray, path: Path, fps: float) -> None:
    first, *rest = map(Image.fromarray, pixels)
    if rest:
        first.save(path, save_all=True, append_images=rest, duration=round(1000 / fps), loop=0)
    else:
        first.save(path)


def _write_mp4(pixels: np.ndarray, path: Path, fps: float) -> None:
    # The format that every player knows cannot store odd sides.
    pixel_format = "yuv444p" if pixels.shape[1] % 2 or pixels.shape[2] % 2 else "yuv420p"
    imageio.mimwrite(path, list(pixels), fps=fps, quality=8, macro_block_size=1, pixelformat=pixel_format)
    # The writer does not report an ffmpeg that failed at the end, as it does on a full disk.
    try:
        written, _ = imageio_ffmpeg.count_frames_and_secs(str(path))
    except RuntimeError:
        written = 0
    if written != len(pixels):
        raise OSError(f"ffmpeg wrote {written} of {len(pixels)} frames; check the free disk space")
