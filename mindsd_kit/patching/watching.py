"""Keeps a pipeline's patch up with its components, and marks where each of its calls begins and ends."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from typing import Any

import torch

from mindsd_kit.errors import MindsdError, UnsupportedModelError
from mindsd_kit.models import conditioning, family_of
from mindsd_kit.patching import entry, installing, running, subclass, upstream
from mindsd_kit.patching.patch_state import Patch, patch_of
from mindsd_kit.patching.patched_model import patched_model_of

logger = logging.getLogger("mindsd_kit")


def components(target: object) -> Mapping[str, Any]:
    """A pipeline's, by name. A bare model is called `transformer`."""
    parts = {"transformer": target} if isinstance(target, torch.nn.Module) else getattr(target, "components", None)
    if not isinstance(parts, Mapping):
        raise UnsupportedModelError(f"target must be a diffusers pipeline or model, not {type(target).__name__}")
    return parts


def start(target: object, patch: Patch) -> None:
    for part in components(target).values():
        if patched_model_of(upstream.uncompiled(part)):
            entry.cover(part)
    if callable(target) and not isinstance(target, torch.nn.Module):
        subclass.apply(target, _methods)
        vars(target)["_mindsd_patch"] = patch


def stop(target: object) -> None:
    for part in components(target).values():
        entry.uncover(part)
    if patch_of(target) is not None:
        del vars(target)["_mindsd_patch"]
        subclass.undo(target, _methods)


def _methods(base: Any) -> dict[str, Any]:
    @functools.wraps(base.__call__)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (patch := patch_of(self)) is None:
            return base.__call__(self, *args, **kwargs)
        with running.announce(self) as run:
            _catch_up(self, patch, run)
            return base.__call__(self, *args, **kwargs)

    def __setattr__(self: Any, name: str, value: object) -> None:
        base.__setattr__(self, name, value)
        # A callback may swap experts in the middle of a call. A refusal is told by the next call.
        if isinstance(value, torch.nn.Module) and (patch := patch_of(self)) and name in components(self):
            with contextlib.suppress(MindsdError):
                _adopt(self, patch, name, value)

    return {"__call__": __call__, "__setattr__": __setattr__, **conditioning.pipeline_methods(base)}


def _catch_up(pipeline: Any, patch: Patch, run: running.Run) -> None:
    """A model that runs unpatched must not leave the last generation's report standing."""
    for name, part in components(pipeline).items():
        try:
            _adopt(pipeline, patch, name, part)
        except MindsdError as error:
            problem = f"{name} was set after patch(), and runs unpatched: {error}"
            patch.generation_of(run).cannot(problem)
            logger.warning("%s", problem)
        else:
            if name in patch.patched_models and part is not None and not patched_model_of(upstream.uncompiled(part)):
                patch.generation_of(run).note(f"{name} is no longer patched")


def _adopt(pipeline: Any, patch: Patch, name: str, part: object) -> None:
    model = upstream.uncompiled(part)
    if not isinstance(model, torch.nn.Module):
        return
    if (
        patched_model_of(model) is None and model not in patch.models
    ):  # One that it has been on was unpatched by choice.
        if family := family_of(model):
            installing.apply(pipeline, {model: installing.patched_model_for(name, model, family, patch)})
            logger.info("patched %s (%s), which was set after patch()", name, type(model).__name__)
        elif name.startswith(("transformer", "unet")) and model not in patch.left_alone:
            raise UnsupportedModelError(f"{type(model).__name__} is of no known family")
    if patched := patched_model_of(model):
        entry.cover(part)
        if patched.patch is patch:  # A deep copy learns its models here.
            patch.patched_models.setdefault(patched.name, patched)
            patch.models.add(model)
