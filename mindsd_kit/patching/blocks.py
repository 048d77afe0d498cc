"""What can be read from a model without running or moving it: its blocks, their device and attention shapes."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.models import Family, find_modules
from mindsd_kit.patching import upstream
from mindsd_kit.sparse.warmup import Shape

_COMPRESSIONS = ("vae_scale_factor_{}", "vae_{}_compression_ratio", "vae_{}_scale_factor")  # as pipelines name them


def blocks_of(model: torch.nn.Module, family: Family) -> list[torch.nn.Module]:
    """The modules that hold self-attention. Many of diffusers' models do not list their repeated blocks."""
    attention = set(find_modules(model, family.self_attention))
    return [module for module in model.modules() if module is not model and not attention.isdisjoint(module.children())]


def execution_device(model: Any, module: torch.nn.Module) -> torch.device:
    """Offloaded weights rest elsewhere. accelerate's hooks say where they run; under group offload, `device` does."""
    for owner in (*module.modules(), model):
        if (device := upstream.execution_device(owner)) is not None:
            return torch.device(device)
    return getattr(model, "device", None) or next(module.parameters()).device


def attention_shapes(model: Any, family: Family, ranks: int = 1, tokens: int = 0) -> list[Shape]:
    """Each distinct kind of call. A UNet has several head sizes, and a model with a `device_map` several devices."""
    context = upstream.context_of(model)
    ranks = ranks if context is None else context.ulysses_degree
    # Where text joins the image or video tokens, its mask reaches self-attention.
    may_be_padded = bool(family.text) and any("mask" in name for name in inspect.signature(model.forward).parameters)
    shapes = []
    for module in find_modules(model, family.self_attention):
        if (head_shape := family.head_shape(module)) is None:
            raise UnsupportedModelError(
                f"warmup cannot tell the head size of {type(module).__name__}, which lacks `heads` or `inner_dim`; "
                "run one short generation instead"
            )
        dtype = getattr(model, "dtype", None) or next(module.parameters()).dtype
        dense = upstream.dense_path(upstream.chosen_kernel(getattr(module, "processor", None)))
        heads, device = max(head_shape[0] // ranks, 1), execution_device(model, module)
        shapes.append(Shape(heads, head_shape[1], dtype, device, 0 if family.pyramid else tokens, may_be_padded, dense))
    return list(dict.fromkeys(shapes))


def token_count(pipeline: Any, model: Any, size: Mapping[str, int | None]) -> int:
    """About how many image or video tokens a call with this height, width and num_frames has. 0 if that is not known.

    What `size` leaves open is the pipeline's default. Text and reference images are not counted.
    """
    defaults = {name: each.default for name, each in inspect.signature(pipeline.__call__).parameters.items()}
    height, width, frames = (size.get(name) or defaults.get(name, 1) for name in ("height", "width", "num_frames"))
    if not all(isinstance(side, int) for side in (height, width, frames)):
        return 0

    def first_of(owner: object, *names: str) -> Any:
        return next(filter(None, (getattr(owner, name, None) for name in names)), 1)

    space = first_of(pipeline, *(name.format("spatial") for name in _COMPRESSIONS), "vae_scale_factor")
    time = first_of(pipeline, *(name.format("temporal") for name in _COMPRESSIONS))
    patch, frames_a_patch = (
        first_of(model.config, "patch_size", "all_patch_size"),
        first_of(model.config, "patch_size_t"),
    )
    patch = patch if isinstance(patch, int) else patch[-1]
    if patch == 1 and "img_ids" in inspect.signature(model.forward).parameters:
        patch = 2  # FLUX's pipelines pack the latents themselves.
    return int(-(-frames // (time * frames_a_patch)) * (height // (space * patch)) * (width // (space * patch)))
