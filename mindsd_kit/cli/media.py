"""Reads input images, and writes results whole or not at all."""

import contextlib
import errno
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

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


def default_suffix(frames: np.ndarray) -> str:
    return ".mp4" if len(frames) > 1 else ".png"


def write_frames(frames: np.ndarray, path: Path, fps: float, overwrite: bool = True) -> None:
    """Write `[frames, height, width, 3]` values from 0 to 1. Several frames make an animated PNG or GIF."""
    target = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=target.parent) as staging:
            staged = Path(staging, "result.part")
            stage(frames, staged, path.suffix.lower(), fps)
            publish(staged, target, overwrite)
    except OSError as error:
        raise ArgumentError(f"--output {path} could not be written: {error.strerror or error}") from None


def stage(frames: np.ndarray, staged: Path, suffix: str, fps: float) -> None:
    """Write the format of `suffix` under another name, through to the disk."""
    pixels = (frames.clip(0, 1) * 255).round().astype(np.uint8)
    if suffix == ".mp4":
        _write_mp4(pixels, staged, fps)
    else:
        first, *rest = map(Image.fromarray, pixels)
        animation: dict[str, Any] = {
            "save_all": True,
            "append_images": rest,
            "duration": _frame_time(suffix, fps),
            "loop": 0,
        }
        first.save(staged, suffix[1:], **(animation if rest else {}))
    with staged.open("rb+") as file:
        os.fsync(file.fileno())


def publish(staged: Path, target: Path, overwrite: bool) -> None:
    """Give a staged file its name. Another program may have taken that while the model ran."""
    if not overwrite and os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "a file of that name has appeared; add --overwrite to replace it")
    staged.replace(target)


def _frame_time(suffix: str, fps: float) -> float:
    """In milliseconds. A GIF counts in tens, and players slow anything under 20 down to 100."""
    return max(20, round(1000 / fps, -1)) if suffix == ".gif" else 1000 / fps


def _write_mp4(pixels: np.ndarray, path: Path, fps: float) -> None:
    count, height, width, _ = pixels.shape
    name = str(path.absolute())  # so that ffmpeg never reads it as an option or a protocol
    writer = imageio_ffmpeg.write_frames(
        name,
        (width, height),
        quality=8,
        macro_block_size=1,
        # The format that every player knows cannot store odd sides.
        pix_fmt_out="yuv444p" if height % 2 or width % 2 else "yuv420p",
        input_params=["-r", str(fps)],  # The `fps` argument is rounded to two decimals.
        output_params=["-f", "mp4"],
        ffmpeg_log_level="error",
    )
    # The writer may not report an ffmpeg that failed, as on a full disk, so the frames are counted instead.
    with contextlib.suppress(OSError), contextlib.closing(writer):
        writer.send(None)
        for frame in pixels:
            writer.send(frame.tobytes())
    try:
        written, _ = imageio_ffmpeg.count_frames_and_secs(name)
    except RuntimeError:
        written = 0
    if written != count:
        raise OSError(f"ffmpeg wrote {written} of {count} frames; check the free disk space")
