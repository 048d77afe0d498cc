"""Writes a result as a video or a picture, with what it was made from in the file's metadata."""

import contextlib
import json
import logging
import tempfile
import wave
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from mindsd_kit.errors import ArgumentError

logger = logging.getLogger("mindsd_kit.notes")

SUFFIXES = (".mp4", ".gif", ".png", ".jpg", ".jpeg", ".webp")
_DEFAULT_QUALITY = 8
_MAX_COMMENT = 60_000  # bytes; a JPEG's comment holds no more
# Players take an untagged HD video for BT.709, while ffmpeg converts to BT.601 unless it is told.
_BT_709 = "scale=out_color_matrix=bt709:out_range=tv,setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709"


class Sound(NamedTuple):
    samples: np.ndarray  # [channels, samples], from -1 to 1
    rate: int


class Clip(NamedTuple):
    frames: np.ndarray  # [frames, height, width, 3], from 0 to 1
    fps: float = 16
    sound: Sound | None = None
    metadata: Mapping[str, Any] = {}

    def default_suffix(self) -> str:
        return ".mp4" if len(self.frames) > 1 else ".png"


def check_format(suffix: str, is_video: bool, quality: int | None) -> None:
    """An empty suffix stands for the default format."""
    suffix = suffix.lower() or (".mp4" if is_video else ".png")
    if is_video and suffix in (".jpg", ".jpeg"):
        raise ArgumentError(f"a {suffix} file holds one picture, and this is a video; write .mp4, .webp, .gif or .png")
    if quality is not None and suffix in (".png", ".gif"):
        raise ArgumentError(f"--video-quality {quality} is for .mp4, .webp and .jpg, not {suffix}; leave it out")


def encode(clip: Clip, path: Path, suffix: str, quality: int | None = None) -> None:
    """In the format of `suffix`. A PNG, GIF or WebP of several frames is animated. `quality` is from 1 to 10."""
    check_format(suffix, len(clip.frames) > 1, None)
    pixels, comment = (clip.frames.clip(0, 1) * 255).round().astype(np.uint8), _comment(clip.metadata)
    if suffix == ".mp4":
        _write_mp4(pixels, path, clip, comment, quality or _DEFAULT_QUALITY)
        return
    if clip.sound is not None:
        logger.warning(f"a {suffix} file holds no sound; write an .mp4 to keep it")
    first, *rest = map(Image.fromarray, pixels)
    options = _options(suffix, comment, quality or _DEFAULT_QUALITY)
    if rest:
        options |= {"save_all": True, "append_images": rest, "duration": _frame_time(suffix, clip.fps), "loop": 0}
    first.save(path, "jpeg" if suffix == ".jpg" else suffix[1:], **options)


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


def _write_mp4(pixels: np.ndarray, path: Path, clip: Clip, comment: str, quality: int) -> None:
    count, height, width, _ = pixels.shape
    name = str(path.absolute())  # so that ffmpeg never reads it as an option or a protocol
    with tempfile.TemporaryDirectory() as folder:
        sound = {} if clip.sound is None else {"audio_path": _write_wav(clip.sound, folder), "audio_codec": "aac"}
        writer = imageio_ffmpeg.write_frames(
            name,
            (width, height),
            quality=quality,
            macro_block_size=1,
            # The format that every player knows cannot store odd sides.
            pix_fmt_out="yuv444p" if height % 2 or width % 2 else "yuv420p",
            input_params=["-r", str(clip.fps)],  # The `fps` argument is rounded to two decimals.
            output_params=["-vf", _BT_709, "-colorspace", "bt709", "-metadata", f"comment={comment}", "-f", "mp4"],
            ffmpeg_log_level="error",
            **sound,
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
        raise OSError(f"ffmpeg wrote {written} of {count} frames, as on a full disk")


def _write_wav(sound: Sound, folder: str) -> str:
    with wave.open(name := str(Path(folder, "sound.wav")), "wb") as file:
        file.setparams((len(sound.samples), 2, sound.rate, 0, "NONE", ""))
        file.writeframes((sound.samples.T.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
    return name
