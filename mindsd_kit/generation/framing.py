"""Fits a request's size and length to the images and videos that it is given."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from mindsd_kit.errors import ArgumentError
from mindsd_kit.generation.extras import Frames
from mindsd_kit.generation.io import media
from mindsd_kit.generation.request import Request
from mindsd_kit.loading.recipe import Recipe
from mindsd_kit.loading.spec import MAX_FRAMES

logger = logging.getLogger("mindsd_kit.notes")

SizeCheck = Callable[[dict[str, Any]], None]  # It may refuse the size and frames that inputs are about to be given.


def check_size(request: Request, recipe: Recipe) -> None:
    if request.frames is not None and request.frames not in (lengths := recipe.lengths):
        raise ArgumentError(
            f"frames {request.frames}: {recipe.name} takes from {lengths[0]} to {lengths[-1]}; choose one"
        )
    if recipe.both_sides and (request.width is None) != (request.height is None):
        raise ArgumentError(f"{recipe.name} takes a width only with a height; give both, or neither")
    for side, length, only in zip(
        ("width", "height"), (request.width, request.height), recipe.size or (0, 0), strict=True
    ):
        if length is not None and recipe.crops and length != only:
            raise ArgumentError(f"{side} {length}: {recipe.name} accepts only a {side} of {only}; leave it out")
        if length is not None and length % recipe.multiple:
            lower = length - length % recipe.multiple
            nearest = " or ".join(str(other) for other in (lower, lower + recipe.multiple) if other)
            raise ArgumentError(
                f"{side} {length}: {recipe.name} needs sides divisible by {recipe.multiple}; write {nearest}"
            )


def read_videos(arguments: dict[str, Any], request: Request, recipe: Recipe, remakes: bool) -> float | None:
    """Puts frames in place of their files. A video that is remade sets the length; its rate is returned."""
    rate, length = None, MAX_FRAMES
    if remakes and request.video is not None:
        wanted = request.frames or recipe.frames or MAX_FRAMES
        given = request.video
        frames, rate = media.read_video(given, "video", wanted + 1) if isinstance(given, Path) else (given, None)
        name = given if isinstance(given, Path) else "the video"
        if request.frames is not None and len(frames) < request.frames:
            raise ArgumentError(
                f"frames {request.frames}: {name} has only {len(frames)}; ask for fewer, or leave it out"
            )
        most = min(wanted, len(frames))
        if not (length := max((known for known in recipe.remade_lengths if known <= most), default=0)):
            raise ArgumentError(f"frames {most}: {recipe.name} needs a video of at least {recipe.remade_lengths[0]}")
        if length < len(frames):
            logger.info(f"Using the first {length} frames of {name}")
        arguments["video"], arguments["num_frames"] = frames[:length], length
    for key, value in arguments.items():
        if isinstance(value, Frames):
            arguments[key] = media.read_video(value.path, key, length).frames
    if length < MAX_FRAMES and isinstance(mask := arguments.get("mask"), list):
        if 1 < len(mask) < length:
            raise ArgumentError(f"mask has {len(mask)} frames, and the video {length}; give as many, or one image")
        arguments["mask"] = mask * length if len(mask) == 1 else mask[:length]
    return rate


def set_size(
    arguments: dict[str, Any], request: Request, recipe: Recipe, remakes: bool, check: SizeCheck | None = None
) -> None:
    """The sides that the request leaves open: the recipe's, or those that give its area the input's aspect ratio."""
    given = next((arguments[key] for key in ("image", "video") if key in arguments), None)
    image = given[0] if isinstance(given, list) else given
    if recipe.size is None:
        return
    if not isinstance(image, Image.Image):
        arguments["width"], arguments["height"] = request.width or recipe.size[0], request.height or recipe.size[1]
        return
    size = (
        recipe.size if recipe.crops else _following(image.width / image.height, request, recipe.size, recipe.multiple)
    )
    arguments["width"], arguments["height"] = size
    if check is not None:
        check({"width": size[0], "height": size[1], "frames": len(arguments.get("video", ())) if remakes else 1})
    is_asked = bool(request.width and request.height)
    if is_asked and _differs(image, size):
        logger.warning(
            f"the input is {image.width}×{image.height}, and may be stretched to {size[0]}×{size[1]}; "
            "give only one side to keep its shape"
        )
    for key in ("image", "last_image"):
        if not is_asked and isinstance(still := arguments.get(key), Image.Image) and _differs(still, size):
            logger.info(f"Cropping the {key} to the shape of {size[0]}×{size[1]}")
            arguments[key] = ImageOps.fit(still, size, Image.Resampling.LANCZOS)
    if remakes and "video" in arguments:  # VACE would keep a small video's size, and fail on it.
        arguments["video"] = [frame.resize(size, Image.Resampling.LANCZOS) for frame in arguments["video"]]


def _following(ratio: float, request: Request, size: tuple[int, int], multiple: int) -> tuple[int, int]:
    def snapped(length: float) -> int:
        return max(1, round(length) // multiple) * multiple

    height = request.height or (request.width / ratio if request.width else math.sqrt(math.prod(size) / ratio))
    return request.width or snapped(height * ratio), request.height or snapped(height)


def _differs(image: Image.Image, size: tuple[int, int]) -> bool:
    """By more than the rounding of the sides explains."""
    return not math.isclose(image.width / image.height, size[0] / size[1], rel_tol=0.05)
