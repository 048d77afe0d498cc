"""Reads the pictures and videos that a pipeline is given."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image, ImageOps

from mindsd_kit.errors import ArgumentError

logger = logging.getLogger("mindsd_kit.notes")

MAX_VIDEO_PIXELS = 2 * 10**9
_SOUND_DELAY = 0.05  # seconds that a sound codec may add to the length in a header


class Video(NamedTuple):
    frames: list[Image.Image]
    fps: float | None  # A folder and a still picture have none.


def read_image(path: Path, label: str) -> Image.Image:
    with _explained(f"{label} {path}", "a whole picture, such as a PNG or JPEG"), Image.open(path) as image:
        return _as_rgb(image, f"{label} {path}")


def read_video(path: Path, label: str, most: int) -> Video:
    """The first frames of a video, an animation or a folder of pictures. A picture is a video of one frame."""
    kept, pixels, wanted = [], 0, "a whole video, such as an MP4, or a folder of pictures"
    with _explained(f"{label} {path}", wanted), _opened(path, label) as (frames, fps):
        for frame in itertools.islice(frames, most):
            kept.append(frame)
            if (pixels := pixels + frame.width * frame.height) > MAX_VIDEO_PIXELS:
                break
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
def _explained(subject: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError:
        raise
    except Exception as error:  # Each of Pillow's decoders raises its own types on a damaged file.
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"{subject} cannot be read ({reason}); give {wanted}") from None


@contextlib.contextmanager
def _opened(path: Path, label: str) -> Iterator[tuple[Iterator[Image.Image], float | None]]:
    if path.is_dir():
        yield (read_image(file, label) for file in pictures_in(path)), None
    elif _is_picture(path):
        with Image.open(path) as image:
            image.load()  # A WebP tells its frame's duration only then.
            fps = 1000 / image.info["duration"] if image.info.get("duration") else None
            yield _animation_frames(image, path, label), fps
    else:
        # Absolute, so that FFmpeg never reads the name as a protocol; and a playlist stays on the disk.
        name, options = str(path.resolve(strict=True)), {"protocol_whitelist": "file"}
        with av.open(name, container_options=options, metadata_errors="replace") as container:
            # PyAV 15 crashes when it decodes a stream whose codec is unknown.
            if (stream := next((found for found in container.streams.video if found.codec_context), None)) is None:
                raise ValueError("it holds no video in a known format")
            rate = float(stream.average_rate or stream.guessed_rate or 25)
            yield _video_frames(container, stream, rate), rate


def _animation_frames(image: Image.Image, path: Path, label: str) -> Iterator[Image.Image]:
    for index in range(getattr(image, "n_frames", 1)):  # Pillow's own iterator ends quietly at a missing frame.
        image.seek(index)
        yield _as_rgb(image, f"{label} {path}")
    if image.format == "GIF" and b"\0;" not in path.read_bytes().rstrip()[-4:]:  # It has an end mark, and no length.
        raise EOFError("it is cut off")


def _video_frames(container: av.container.InputContainer, stream: Any, rate: float) -> Iterator[Image.Image]:
    """FFmpeg ends quietly where a file was cut off, so the end is compared with the length in the header."""
    count, end = 0, 0.0
    for packet in container.demux():
        if packet.size and packet.time_base:
            seconds = float(packet.duration * packet.time_base) if packet.duration else 1 / rate
            end = max(end, float((packet.pts or packet.dts or 0) * packet.time_base) + seconds)
        frames: list[Any] = packet.decode() if packet.stream is stream else []
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise EOFError(f"it is cut off or damaged after {count} frames")
        for frame in frames:
            count += 1
            # Without these arguments, PyAV 15 ignores the video's colour matrix and range.
            image = frame.to_image(src_color_range=frame.color_range, dst_colorspace="DEFAULT", dst_color_range="JPEG")
            yield image.rotate(frame.rotation, expand=True)
    # Of an AVI file, FFmpeg estimates the duration from what is there.
    length = stream.frames / rate if container.format.name == "avi" else (container.duration or 0) / av.time_base
    if count != stream.frames and end < length - (_SOUND_DELAY if container.streams.audio else 0.5 / rate):
        raise EOFError(f"it is cut off after {end:.2f} of its {length:.2f} seconds")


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
