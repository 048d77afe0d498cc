"""Turns the fields of an HTTP request into a job, and refuses whatever would name a file, a URL or another model."""

import dataclasses
import io
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import av
from PIL import Image
from pydantic import Field

from mindsd_kit.config.checked import BadKey, Checked, clean_key
from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.generation.request import INPUTS, Request
from mindsd_kit.generation.rows import clean_row
from mindsd_kit.serve.messages import Job
from mindsd_kit.serve.settings import ServerSettings

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# MP4 or Matroska. FFmpeg would also take a playlist, which can name the server's files.
_VIDEO_START = re.compile(rb"\0...ftyp|\x1a\x45\xdf\xa3", re.DOTALL)


class _ApiFields(Checked):
    """Those that OpenAI's API has, and a row of a prompts file has not."""

    model: str | None = None
    user: str | None = None  # It only labels a request.


class _VideoFields(_ApiFields):
    seconds: Annotated[float, Field(gt=0, le=3600)] | None = None
    fps: Annotated[float, Field(ge=1, le=240)] | None = None


class _ImageFields(_ApiFields):
    n: Annotated[int, Field(ge=1, le=10)] = 1
    output_format: Literal["png", "jpeg", "webp"] = "png"
    response_format: Literal["b64_json"] = "b64_json"


def read_jobs(pairs: list[tuple[str, Any]], is_video: bool, settings: ServerSettings, model: str) -> list[Job]:
    """One job, or `n` of them with seeds that count up. An upload's value is its bytes."""
    kind = _VideoFields if is_video else _ImageFields
    own, row, uploads = {}, [], {}
    loras: list[Any] | None = None
    for written, value in pairs:
        key = clean_key(written).removesuffix("[]")
        if value is None or (key, value) == ("size", "auto") or (value == "" and key != "negative_prompt"):
            continue
        if key == "input_reference":
            key = "video" if isinstance(value, bytes) and _VIDEO_START.match(value) else "image"
        if key in own or key in uploads:
            raise BadKey((key,), "set twice; keep one")
        if key in INPUTS:
            uploads[key] = _checked_upload(key, value, settings)
        elif isinstance(value, bytes):
            raise BadKey((written,), f"takes no upload; those go in input_reference, {', '.join(INPUTS)}")
        elif key == "lora":
            loras = [*(loras or ()), *(value if isinstance(value, list) else [value])]
        elif key in kind.model_fields:
            own[key] = value
        else:
            row.append((written, value))
    if not all(isinstance(name, str) for name in loras or ()):
        raise BadKey(("lora",), f'{brief(loras)} is not valid; write "NAME" or "NAME:0.7", or a list of them')

    fields, given = kind(**own), clean_row(row, Path())
    if fields.model not in (None, model):
        raise BadKey(("model",), f"{brief(fields.model)} is not served here; write {model!r}, or leave it out")
    given |= {"fps": fields.fps} if isinstance(fields, _VideoFields) and fields.fps else {}
    request = Request(**dict(settings.defaults) | given)
    if isinstance(fields, _ImageFields):
        if given.get("frames") is not None and request.frames != 1:
            raise BadKey(("frames",), f"{request.frames} make a video; send it to /v1/videos")
        request = request.model_copy(update={"frames": None, "fps": None})
        settings.limits.check(request.settings())
        job = Job(request, f".{fields.output_format}", False, uploads, loras)
        return [_with_seed(job, request.seed + index) for index in range(fields.n)]
    if fields.seconds and "frames" in given:
        raise BadKey(("seconds",), "frames is given too; keep one")
    settings.limits.check(request.settings())
    return [Job(request, request.suffix.lower() or ".mp4", True, uploads, loras, fields.seconds)]


def _with_seed(job: Job, seed: int) -> Job:
    request = Request.read(dict(job.request) | {"seed": seed})
    return dataclasses.replace(job, request=request, id=uuid.uuid4().hex)


def _checked_upload(key: str, value: object, settings: ServerSettings) -> bytes:
    if not isinstance(value, bytes):
        raise BadKey((key,), f"{brief(value)} is not an upload; send the file itself, in multipart/form-data")
    try:
        width, height, frames = _size_of(value, may_be_video=key == "video")
    except Image.DecompressionBombError:
        raise ArgumentError(f"{key} is over the limit frame_pixels={settings.limits.frame_pixels}; shrink it") from None
    except Exception:  # Each decoder raises its own types on a damaged file.
        kinds = "PNG, JPEG, WebP or GIF" + ", or an MP4, MOV, WebM or MKV" * (key == "video")
        raise BadKey((key,), f"the upload cannot be read; send a {kinds}") from None
    settings.limits.check_value("frame_pixels", width * height, f"the width × height of {key}")
    settings.limits.check_value("pixels", width * height * frames, f"the width × height × frames of {key}")
    return value


def _size_of(upload: bytes, may_be_video: bool) -> tuple[int, int, int]:
    """The width, height and frames, as the file's header gives them."""
    if not (may_be_video and _VIDEO_START.match(upload)):
        image = Image.open(io.BytesIO(upload), formats=_IMAGE_FORMATS)
        return *image.size, getattr(image, "n_frames", 1) if may_be_video else 1
    with av.open(io.BytesIO(upload), "r", metadata_errors="replace") as container:
        stream = container.streams.video[0]
        seconds = (container.duration or 0) / av.time_base
        return stream.width, stream.height, stream.frames or round(seconds * (stream.average_rate or 0))
