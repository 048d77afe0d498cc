"""How each family's token grids follow from its config and the arguments of `forward`."""

from collections.abc import Mapping
from typing import Any

import torch

from mindsd_kit.layout import Grid

Inputs = Mapping[str, Any]


def wan(config: Any, inputs: Inputs) -> list[Grid]:
    frames, height, width = inputs["hidden_states"].shape[2:]
    return [(frames // config.patch_size[0], height // config.patch_size[1], width // config.patch_size[2])]


def video(config: Any, inputs: Inputs) -> list[Grid]:
    return [_patched(config, *inputs["hidden_states"].shape[2:])]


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
    """`[B, 3, S]` times, rows and columns. The video starts at the last origin; conditioning tokens come before."""
    cells = coordinates[0].T.cpu()
    origins = (cells == cells.amin(dim=0)).all(dim=1).nonzero()
    if len(origins) == 0:
        return None
    cells = cells[int(origins[-1]) :]
    times, rows, columns = (axis.unique() for axis in cells.T)
    if len(times) * len(rows) * len(columns) != len(cells):
        return None
    is_raster = torch.equal(cells, torch.cartesian_prod(times, rows, columns))
    return [(len(times), len(rows), len(columns))] if is_raster else None


def flux_ids(config: Any, inputs: Inputs) -> torch.Tensor | None:
    # FLUX.2's key/value cache moves the references, and splits the attention call.
    return inputs["img_ids"] if inputs.get("kv_cache_mode") is None else None


def from_image_ids(ids: torch.Tensor) -> list[Grid] | None:
    """One grid for each run of an image number in the (image, row, column) ids."""
    ids = (ids[0] if ids.ndim == 3 else ids).cpu().long()
    found = []
    for picture in ids.split(ids[:, 0].unique_consecutive(return_counts=True)[1].tolist()):
        cells = picture[:, 1:3] - picture[0, 1:3]
        height, width = (cells[-1] + 1).tolist()
        if min(height, width) < 1 or height * width != len(cells):
            return None
        if not torch.equal(cells[:, 0] * width + cells[:, 1], torch.arange(len(cells), device="cpu")):
            return None
        found.append((1, height, width))
    return found
