"""Keeps a pipeline's patch up with its components, and marks where each of its calls begins and ends."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mindsd_kit import subclass
from mindsd_kit.errors import BusyError, MindsdError, UnsupportedModelError
from mindsd_kit.models import conditioning
from mindsd_kit.patching import context, entry, installing, upstream
from mindsd_kit.patching.context import Generation
from mindsd_kit.patching.patch_state import Patch, patch_of
from mindsd_kit.patching.patched_model import patched_model_of

logger = logging.getLogger("mindsd_kit")

_in_use: dict[int, object] = {}  # by the pipeline's identity, since a shallow copy shares its patch


def components(target: object) -> Mapping[str, Any]:
    """A pipeline's, by name. A bare model is called `transformer`."""
    parts = {"transformer": target} if isinstance(target, torch.nn.Module) else getattr(target, "components", None)
    if not isinstance(parts, Mapping):
        raise UnsupportedModelError(f"target must be a diffusers pipeline or model, not {type(target).__name__}")
    return parts


def start(target: object, patch: Patch) -> None:
    """On any error, the pipeline's present patch is back."""
    if callable(target) and not isinstance(target, torch.nn.Module):
        with contextlib.ExitStack() as undo:
            for feature in reversed(present.features if (present := patch_of(target)) else []):
                feature.remove(target)
                undo.callback(feature.install, target)
            for feature in patch.features:
                undo.callback(feature.remove, target)
                feature.install(target)
            undo.pop_all()
        subclass.apply(target, _methods)
        vars(target)["_mindsd_patch"] = patch
    for part in components(target).values():
        if patched_model_of(upstream.uncompiled(part)):
            entry.cover(part)


def stop(target: object) -> None:
    for part in components(target).values():
        entry.uncover(part)
    if (patch := patch_of(target)) is not None:
        del vars(target)["_mindsd_patch"]
        subclass.undo(target, _methods)
        for feature in reversed(patch.features):
            feature.remove(target)


@contextlib.contextmanager
def calling(pipeline: Any, patch: Patch) -> Iterator[Generation]:
    """One generation, around a call of the patched pipeline or of another that shares its components.

    A call inside it joins that generation, as when a subclass calls itself for each of several prompts.
    """
    outer = context.get()
    if outer.pipeline is pipeline and (generation := outer.generations.get(patch)) and not generation.is_denoising:
        yield generation
        return
    with claimed(pipeline):
        generations = {patch: (generation := patch.begin())}
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(context.using(pipeline=pipeline, generations=generations, extra_inputs={}))
                _catch_up(pipeline, patch, generation)
                for feature in patch.features:
                    stack.enter_context(feature.during(generation, pipeline))
                yield generation
        finally:
            for each in generations.values():
                each.end()
        for each in generations.values():  # Not after an error, which the other ranks may not have met.
            each.gather_reports()


@contextlib.contextmanager
def claimed(pipeline: object) -> Iterator[None]:
    claim = object()
    if _in_use.setdefault(id(pipeline), claim) is not claim:  # `setdefault` is atomic.
        raise BusyError(
            f"this {type(pipeline).__name__} is in use: its scheduler can follow only one call at a time. Wait for "
            "that call to return, or give each thread a pipeline with a scheduler of its own, made with from_pipe"
        )
    try:
        yield
    finally:
        del _in_use[id(pipeline)]


def _methods(base: Any) -> dict[str, Any]:
    @functools.wraps(base.__call__)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        with calling(self, patch) if (patch := patch_of(self)) else contextlib.nullcontext():
            return base.__call__(self, *args, **kwargs)

    def __setattr__(self: Any, name: str, value: object) -> None:
        base.__setattr__(self, name, value)
        # A callback may swap experts in the middle of a call. A refusal is told by the next call.
        if isinstance(value, torch.nn.Module) and (patch := patch_of(self)) and name in components(self):
            with contextlib.suppress(MindsdError):
                _adopt(self, patch, name, value)

    overrides = conditioning.pipeline_methods(base, lambda: context.get().extra_inputs)
    return {"__call__": __call__, "__setattr__": __setattr__, **overrides}


def _catch_up(pipeline: Any, patch: Patch, generation: Generation) -> None:
    """A model that runs unpatched must not leave the last generation's report standing."""
    for name, part in components(pipeline).items():
        try:
            _adopt(pipeline, patch, name, part)
        except MindsdError as error:
            problem = f"{name} was set after patch(), and runs unpatched: {error}"
            generation.cannot(problem)
            logger.warning("%s", problem)
        else:
            if name in patch.patched_models and part is not None and not patched_model_of(upstream.uncompiled(part)):
                generation.note(f"{name} is no longer patched")


def _adopt(pipeline: Any, patch: Patch, name: str, part: object) -> None:
    model = upstream.uncompiled(part)
    if not isinstance(model, torch.nn.Module):
        return
    # A model that the patch has been on before was unpatched by choice.
    if patched_model_of(model) is None and model not in patch.models:
        if family := installing.family_for(name, model, patch.config):
            with installing.applied(pipeline, patch, {model: installing.patched_model_for(name, model, family, patch)}):
                logger.info("patched %s (%s), which was set after patch()", name, type(model).__name__)
        elif name.startswith(("transformer", "unet")) and model not in patch.left_alone:
            raise UnsupportedModelError(f"{type(model).__name__} is of no known family")
    if patched := patched_model_of(model):
        entry.cover(part)
        if patched.patch is patch:  # A deep copy learns its models here.
            patch.patched_models.setdefault(patched.name, patched)
            patch.models.add(model)
