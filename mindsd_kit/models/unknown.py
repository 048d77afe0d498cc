"""Models without a family: which of them are denoisers, and a registration that is drafted from the model itself."""

import contextlib
import inspect
import re
from collections.abc import Iterable
from typing import Any

import diffusers
import torch

from mindsd_kit.errors import UnsupportedModelError
from mindsd_kit.models.family import Family
from mindsd_kit.models.table import FAMILIES, family_of

_TIMESTEPS = ("timestep", "timesteps", "t", "timestep_ratio", "time", "sigma")
_NOT_DENOISERS = re.compile(r"control|adapter|vae|autoencoder|text_?encoder|upsampler", re.IGNORECASE)
_NOT_SELF = re.compile(r"attn2|cross|text|txt|context|token_refiner|audio|embed|caption|_to_")
_IMAGE, _TEXT = r"(?:img_|image_|hidden|query|value)\w*(?:\[.*?\])?", r"(?:valid_)?(?:encoder|txt|text)_\w+"
_JOINED = re.compile(rf"cat\(\s*[\[(](?:(?P<text_first>{_TEXT}), {_IMAGE}|{_IMAGE}, {_TEXT})")


def is_denoiser(name: str, part: object) -> bool:
    """Whether a pipeline's component is one: it has a family, or takes a timestep and is no ControlNet or VAE."""
    if family_of(part):
        return True
    if not isinstance(part, torch.nn.Module) or _NOT_DENOISERS.search(f"{name} {type(part).__name__}"):
        return False
    return _timestep_name(_arguments(part)) is not None


def without_attention(model: torch.nn.Module) -> Family:
    """What stands in for a denoiser's missing family. It is enough for the `replay` cache."""
    return Family([], _no_grids, timestep=_timestep_name(_arguments(model)) or "timestep", to_scheduler_time=None)


def _no_grids(config: object, inputs: object) -> None:
    return None


def _arguments(model: object) -> list[str]:
    return list(inspect.signature(type(model).forward).parameters) if isinstance(model, torch.nn.Module) else []


def _timestep_name(arguments: list[str]) -> str | None:
    return next((name for name in _TIMESTEPS if name in arguments), None)


def unsupported(model: object) -> UnsupportedModelError:
    """For a model, or for the name of its class."""
    name = model if isinstance(model, str) else type(model).__name__
    if isinstance(model, str):
        model = _without_weights(model)
    arguments, attention = _arguments(model), _self_attention(model)
    patterns, text = list(attention) or ["*.attn1|*.attn"], _text_position(model, attention.values())
    options = f"text={text!r}, timestep={_timestep_name(arguments) or 'timestep'!r}, to_scheduler_time=None"
    if hasattr(model, "down_blocks"):
        options += ", pyramid=True"
    lines = [
        "from mindsd_kit.experimental import Family, register_family",
        "",
        "def grids(config, inputs):  # the tokens' (frames, height, width)",
        *(f"    {line}" for line in _grid_lines(arguments, getattr(model, "config", None))),
        "",
        f"register_family({name!r}, Family({patterns!r}, grids, {options}))",
    ]
    return UnsupportedModelError(
        f"cannot patch {name}. The known models are {', '.join(FAMILIES)}, and transformers' Swin and SAM-style vision "
        'encoders. The step cache needs no family, so patch(pipe, "turbo") takes any denoiser. For sparse attention, '
        "run this draft first. Check that `text` says where the text tokens are, and that the report then counts "
        "sparse calls:\n\n" + "\n".join(lines)  # not indented, so that it can be pasted
    )


def _without_weights(class_name: str) -> object:
    """diffusers' class of that name at its default size, if there is one."""
    with contextlib.suppress(Exception), torch.device("meta"):
        if issubclass(cls := getattr(diffusers, class_name), diffusers.ModelMixin):
            return cls()
    return None


def _self_attention(model: object) -> dict[str, Any]:
    """A module for each pattern of names, in execution order."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {
        re.sub(r"\.\d+(?=\.|$)", ".*", name): module
        for name, module in sorted(modules, key=lambda named: named[0].startswith("up_blocks"))
        if _is_attention(module) and not any(map(_is_attention, module.children())) and not _NOT_SELF.search(name)
    }


def _is_attention(module: torch.nn.Module) -> bool:
    return hasattr(module, "processor") or type(module).__name__.endswith("Attention")


def _text_position(model: object, attention: Iterable[Any]) -> str:
    """By how a processor, or else the model's file, joins the two. Without such tokens, either answer is right."""
    owners = [type(module.processor) for module in attention if hasattr(module, "processor")]
    for owner in (*owners, inspect.getmodule(type(model))):
        with contextlib.suppress(OSError, TypeError):
            if owner is not None and (joined := _JOINED.search(inspect.getsource(owner))):
                return "first" if joined["text_first"] else "last"
    return "first"


def _grid_lines(arguments: list[str], config: Any) -> list[str]:
    if "img_ids" in arguments:
        return [
            'rows, columns = inputs["img_ids"][..., 1], inputs["img_ids"][..., 2]',
            "return [(1, len(rows.unique()), len(columns.unique()))]",
        ]
    if "img_shapes" in arguments:
        return ['shapes = inputs["img_shapes"][0]', "return [shapes] if isinstance(shapes[0], int) else shapes"]
    if {"num_frames", "height", "width"} <= set(arguments):
        return ['return [(inputs["num_frames"], inputs["height"], inputs["width"])]']
    latents, patch = (arguments[1:] or ["hidden_states"])[0], getattr(config, "patch_size", None)
    if isinstance(patch, list | tuple):
        sizes = "(1, *config.patch_size)[-3:]"
    else:
        side = "config.patch_size" if patch else "1"
        sizes = f"{'config.patch_size_t or 1' if hasattr(config, 'patch_size_t') else 1}, {side}, {side}"
    return [
        f'*_, frames, height, width = 1, *inputs["{latents}"].shape[2:]',
        f"time, down, across = {sizes}",
        "return [(max(frames // time, 1), height // down, width // across)]",
    ]
