"""Writes a result as a video or a picture, with what it was made from in the file's metadata."""

import io
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from mindsd_kit.errors import ArgumentError, MindsdError

logger = logging.getLogger("mindsd_kit.notes")

SUFFIXES = (".mp4", ".gif", ".png", ".jpg", ".jpeg", ".webp")
_DEFAULT_QUALITY = 8
_MAX_COMMENT = 60_000  # bytes; a JPEG's comment holds no more
_BT_709 = _LIMITED_RANGE = 1  # in FFmpeg's numbering


class Sound(NamedTuple):
    samples: np.ndarray  # [channels, samples], from -1 to 1
    rate: int


class Clip(NamedTuple):
    # [frames, height, width, 3], in uint8 or from 0 to 1. A video may come as an iterator of such chunks, read once.
    frames: np.ndarray | Iterator[np.ndarray]
    fps: float = 16
    sound: Sound | None = None
    metadata: Mapping[str, Any] = {}

    def default_suffix(self) -> str:
        return ".png" if isinstance(self.frames, np.ndarray) and len(self.frames) == 1 else ".mp4"


def check_format(suffix: str, is_video: bool, quality: int | None) -> None:
    """An empty suffix stands for the default format."""
    suffix = suffix.lower() or (".mp4" if is_video else ".png")
    if is_video and suffix in (".jpg", ".jpeg"):
        raise ArgumentError(f"a {suffix} file holds one picture, and this is a video; write .mp4, .webp, .gif or .png")
    if quality is not None and suffix in (".png", ".gif"):
        raise ArgumentError(f"--video-quality {quality} is for .mp4, .webp and .jpg, not {suffix}; leave it out")


def encode(clip: Clip, path: Path, suffix: str, quality: int | None = None) -> None:
    """In the format of `suffix`. A PNG, GIF or WebP of several frames is animated. `quality` is from 1 to 10."""
    if quality is not None:
        clip = clip._replace(metadata={**clip.metadata, "video_quality": quality})
    try:
        _encode(clip, path, suffix, quality)
    except (MindsdError, OSError):
        raise
    except (ValueError, av.FFmpegError) as error:  # Each format has a largest size.
        raise ArgumentError(f"a {suffix} file cannot hold this result ({error}); choose another format") from None


def _encode(clip: Clip, path: Path, suffix: str, quality: int | None) -> None:
    if suffix == ".mp4":
        with _CheckedFile(path, "w") as file:
            _write_mp4(clip, file, quality or _DEFAULT_QUALITY)
        if file.error is not None:
            raise file.error
        return
    encoded = io.BytesIO()  # Pillow does not always report a write that a full disk cuts short.
    _write_picture(clip, encoded, suffix, quality or _DEFAULT_QUALITY)
    path.write_bytes(encoded.getbuffer())


class _CheckedFile(io.FileIO):
    """Keeps a failed write's error, which FFmpeg would lose at the end of a file."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)


def _frames(clip: Clip) -> Iterator[np.ndarray]:
    for frame in clip.frames if isinstance(clip.frames, np.ndarray) else itertools.chain.from_iterable(clip.frames):
        yield frame if frame.dtype == np.uint8 else (frame.clip(0, 1) * 255).round().astype(np.uint8)


def _write_picture(clip: Clip, file: io.BytesIO, suffix: str, quality: int) -> None:
    first, *rest = map(Image.fromarray, _frames(clip))
    check_format(suffix, bool(rest), None)
    if clip.sound is not None:
        logger.warning(f"a {suffix} file holds no sound; write an .mp4 to keep it")
    options = _options(suffix, _comment(clip.metadata), quality)
    if rest:
        options |= {"save_all": True, "append_images": rest, "duration": _frame_time(suffix, clip.fps), "loop": 0}
    first.save(file, "jpeg" if suffix == ".jpg" else suffix[1:], **options)


def _comment(metadata: Mapping[str, Any]) -> str:
    """JSON in ASCII, which every format stores unchanged."""
    kept = dict(metadata)
    while len(text := json.dumps(kept)) > _MAX_COMMENT:
        kept[max(kept, key=lambda key: len(json.dumps(kept[key])))] = "(too long to store)"
    return text


def _options(suffix: str, comment: str, quality: int) -> dict[str, Any]:
    if suffix == ".png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("Comment", comment)
        return {"pnginfo": chunks}
    if suffix == ".gif":
        return {"comment": comment}
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = comment
    return {"exif": exif.tobytes(), "quality": 50 + 5 * quality}


def _frame_time(suffix: str, fps: float) -> float:
    """In milliseconds. A GIF counts in tens, and players slow anything under 20 down to 100."""
    return {".gif": max(20, round(1000 / fps, -1)), ".webp": round(1000 / fps)}.get(suffix, 1000 / fps)


def _write_mp4(clip: Clip, file: io.FileIO, quality: int) -> None:
    frames = _frames(clip)
    first = next(frames)
    with av.open(file, "w", format="mp4") as container:
        container.metadata["comment"] = _comment(clip.metadata)
        rate, crf = Fraction(clip.fps).limit_denominator(1001), int((1 - quality / 10) * 51)
        # By default, x264 holds 40 frames to look ahead, which would be most of the memory that writing takes.
        video = container.add_stream("libx264", rate, {"crf": str(crf), "rc-lookahead": "8"})
        video.height, video.width, _ = first.shape
        # The format that every player knows cannot store odd sides.
        video.pix_fmt = "yuv444p" if video.height % 2 or video.width % 2 else "yuv420p"
        # Players take an untagged HD video for BT.709, while FFmpeg converts to BT.601 unless it is told.
        video.colorspace = video.color_primaries = video.color_trc = _BT_709
        video.color_range = _LIMITED_RANGE
        video.thread_type = "AUTO"
        if clip.sound is not None:
            _write_sound(clip.sound, container)
        for pixels in itertools.chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format=video.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG")
            container.mux(video.encode(frame))
        container.mux(video.encode())


def _write_sound(sound: Sound, container: av.container.OutputContainer) -> None:
    layout = f"{len(sound.samples)}c"  # FFmpeg's usual layout for that many channels
    audio = container.add_stream("aac", layout=layout)
    audio.rate = min(audio.codec.audio_rates or [sound.rate], key=lambda rate: abs(rate - sound.rate))
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples.clip(-1, 1), np.float32), "fltp", layout)
    frame.rate, frame.pts = sound.rate, 0
    container.mux(audio.encode(frame) + audio.encode())
