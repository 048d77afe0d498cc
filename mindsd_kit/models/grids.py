"""How each family's token grids follow from its config and the arguments of `forward`."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from mindsd_kit.layout import Grid

Inputs = Mapping[str, Any]


def wan(config: Any, inputs: Inputs) -> list[Grid]:
    frames, height, width = inputs["hidden_states"].shape[2:]
    return [(frames // config.patch_size[0], height // config.patch_size[1], width // config.patch_size[2])]


def kandinsky(config: Any, inputs: Inputs) -> list[Grid] | None:
    if inputs.get("sparse_params") is not None:  # Its NABLA checkpoints are sparse by their own rule.
        return None
    frames, height, width = inputs["hidden_states"].shape[1:4]
    return [(frames // config.patch_size[0], height // config.patch_size[1], width // config.patch_size[2])]


def video(config: Any, inputs: Inputs) -> list[Grid]:
    return [_patched(config, *inputs["hidden_states"].shape[2:])]


def framepack_history(config: Any, inputs: Inputs) -> int:
    """Conditioning and earlier frames come first, at three resolutions."""
    patches = {"latents_clean": (1, 2, 2), "latents_history_2x": (2, 4, 4), "latents_history_4x": (4, 8, 8)}
    return sum(
        math.prod(math.ceil(side / step) for side, step in zip(inputs[name].shape[2:], patch, strict=True))
        for name, patch in patches.items()
        if inputs.get(name) is not None
    )


def cogvideox(config: Any, inputs: Inputs) -> list[Grid]:
    _, frames, _, height, width = inputs["hidden_states"].shape
    return [_patched(config, frames, height, width)]


def image(config: Any, inputs: Inputs) -> list[Grid]:
    return [_patched(config, 1, *inputs["hidden_states"].shape[2:])]


def _patched(config: Any, frames: int, height: int, width: int) -> Grid:
    frames_per_patch = getattr(config, "patch_size_t", None) or 1
    return frames // frames_per_patch, height // config.patch_size, width // config.patch_size


def unet(config: Any, inputs: Inputs) -> list[Grid]:
    height, width = inputs["sample"].shape[2:]
    return [(1, height, width)]


def qwen(config: Any, inputs: Inputs) -> list[Grid] | None:
    first, *others = inputs["img_shapes"]
    if any(shapes != first for shapes in others):
        return None
    return list(first) if isinstance(first[0], list | tuple) else [first]


def z_image(config: Any, inputs: Inputs) -> list[Grid] | None:
    first, *others = inputs["x"]
    if isinstance(first, list) or any(x.shape != first.shape for x in others):  # Omni, or mixed sizes
        return None
    _, frames, height, width = first.shape
    patch = inputs.get("patch_size", 2)
    return [(frames // inputs.get("f_patch_size", 1), height // patch, width // patch)]


def ltx(config: Any, inputs: Inputs) -> list[Grid] | torch.Tensor:
    if inputs.get("video_coords") is not None:
        return inputs["video_coords"]
    return [(inputs["num_frames"], inputs["height"], inputs["width"])]


def from_video_coords(coordinates: torch.Tensor) -> list[Grid] | None:
    """`[B, 3, S]` times, rows and columns. The video is the longest run of frames whose time rises.

    Conditioning tokens come before it. A window of a long video has the frames that it continues after it.
    """
    cells = coordinates[0].T.cpu()
    rows, columns = cells[:, 1].unique(), cells[:, 2].unique()
    raster = torch.cartesian_prod(rows, columns)
    frames = cells[len(cells) % len(raster) :].reshape(-1, len(raster), 3)
    times = frames[:, 0, 0]
    is_whole = (frames[:, :, 1:] == raster).all(dim=(1, 2)) & (frames[:, :, 0] == times[:, None]).all(dim=1)
    if len(frames) == 0 or not is_whole.all():
        return None
    runs = torch.cat([times.new_zeros(1), (times.diff() <= 0).cumsum(0)]).unique(return_counts=True)[1].tolist()
    return [(length, len(rows), len(columns)) for length in runs[runs.index(max(runs)) :]]


def flux_ids(config: Any, inputs: Inputs) -> torch.Tensor | None:
    # FLUX.2's key/value cache moves the references, and splits the attention call.
    return inputs["img_ids"] if inputs.get("kv_cache_mode") is None else None


def flux_3_ids(config: Any, inputs: Inputs) -> torch.Tensor:
    """It numbers its images on the last axis."""
    ids = [x for name in ("img_ids", "image_cond_ids") if (x := inputs.get(name)) is not None]
    return torch.cat([torch.cat([x[..., 3:], x[..., 1:3]], dim=-1) for x in ids], dim=-2)


def from_image_ids(ids: torch.Tensor) -> list[Grid] | None:
    """One grid for each run of an image number in the (image, row, column) ids."""
    ids = (ids[0] if ids.ndim == 3 else ids).cpu().double()
    images = ids.split(ids[:, 0].unique_consecutive(return_counts=True)[1].tolist())
    found = [grid for image in images if (grid := _raster(image[:, 1:3]))]
    return found if len(found) == len(images) else None


def from_leading_video(coordinates: torch.Tensor) -> list[Grid] | None:
    """`[B, 3, S]` times, rows and columns, or those with a start and an end. Keyframes follow the video."""
    cells = coordinates[0].cpu().double()
    return _first_video((cells[..., 0] if cells.ndim == 3 else cells).T)


def from_trailing_video(cells: torch.Tensor) -> list[Grid] | None:
    """`[S, 3]` times, rows and columns. Text, keyframes, references and sound come before the video."""
    return _first_video(-cells.cpu().double().flip(0))


def _first_video(cells: torch.Tensor) -> list[Grid] | None:
    """The frames at the start of `[S, 3]`, for as long as they have the same cells and time goes forward."""
    size = int((cells[:, 0] == cells[0, 0]).cumprod(dim=0).sum())
    if (image := _raster(cells[:size, 1:])) is None:
        return None
    frames = cells[: len(cells) // size * size].unflatten(0, (-1, size))
    follows = (frames[1:, :, 1:] == frames[0, :, 1:]).all(dim=2) & (frames[1:, :, 0] > frames[:-1, :, 0])
    return [(1 + int(follows.all(dim=1).cumprod(dim=0).sum()), image[1], image[2])]


def _raster(cells: torch.Tensor) -> Grid | None:
    """The image that these (row, column) pairs fill, row by row."""
    rows, columns = (axis.unique() for axis in cells.T)
    is_raster = len(rows) * len(columns) == len(cells) and torch.equal(cells, torch.cartesian_prod(rows, columns))
    return (1, len(rows), len(columns)) if is_raster else None
