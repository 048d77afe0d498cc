"""Where a forward pass enters a patched model: its record is made, and the features go around it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from mindsd_kit import subclass
from mindsd_kit.patching import companions, compiled, context, upstream
from mindsd_kit.patching.patched_model import Feature, PatchedModel, patched_model_of

_begin = torch.compiler.disable(PatchedModel.begin_pass)  # After a graph break, Dynamo would try to compile it.


def install(model: Any, patched: PatchedModel) -> None:
    vars(model)["_mindsd_patched"] = patched
    if not patched.is_vision:
        subclass.apply(model, _methods)
        # torch.compile's wrapper keeps the `__call__` that the model had then, but sees later hooks.
        vars(model)["_mindsd_hook"] = model.register_forward_pre_hook(_hook, with_kwargs=True)


def remove(model: Any) -> None:
    vars(model).pop("_mindsd_patched", None)
    if hook := vars(model).pop("_mindsd_hook", None):
        hook.remove()
    subclass.undo(model, _methods)


def cover(part: object) -> None:
    """If `part` is torch.compile's wrapper, let passes enter there, outside the graph."""
    if (model := upstream.uncompiled(part)) is not part and hasattr(model, "_mindsd_hook"):
        subclass.apply(part, _wrapper_methods)


def uncover(part: object) -> None:
    subclass.undo(part, _wrapper_methods)


def _wrapper_methods(base: Any) -> dict[str, Any]:
    inherited = base.__call__

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return inherited(self, *args, **kwargs)
        return _enter(upstream.uncompiled(self), functools.partial(inherited, self), args, kwargs)

    return {"__call__": __call__}


def _methods(base: Any) -> dict[str, Any]:
    @contextlib.contextmanager
    def cache_context(self: Any, name: str, *args: Any, **kwargs: Any) -> Iterator[None]:
        with (
            context.using(branch_name=str(name), branch_options=kwargs),
            base.cache_context(self, name, *args, **kwargs),
        ):
            yield

    return {**_wrapper_methods(base), **({"cache_context": cache_context} if hasattr(base, "cache_context") else {})}


def _enter(model: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    patched = patched_model_of(model)
    if patched is None or patched.is_entered:
        return call(*args, **kwargs)
    companions.check_processors(model)
    current = _begin(patched, *_read(patched, args, kwargs), model)
    for feature in reversed(patched.features):
        call = functools.partial(_around, feature, call)
    with context.using(current=current):
        output = call(*args, **kwargs)
    # Only a patched pipeline says when a generation ends. Elsewhere, any pass of the last step may be its last.
    generation = current.generation
    if not generation.is_denoising and generation not in context.get().generations.values():
        generation.gather_reports()
    return output


def _around(feature: Feature, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    current = context.get().current  # An outer feature may have replaced it.
    assert current is not None
    return feature.around(current, call, args, kwargs)


def _hook(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    patched = model._mindsd_patched
    if torch.compiler.is_compiling():
        tensors, sides, positions = _read(patched, args, kwargs)
        compiled.observe(patched.tag, " ".join(tensors), list(tensors.values()), sides, positions)
    elif not patched.is_entered:
        _begin(patched, *_read(patched, args, kwargs), None)


def _read(
    patched: PatchedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, torch.Tensor], list[int], torch.Tensor | None]:
    """The arguments of `PatchedModel.begin_pass`. No values are read, so that it compiles."""
    # Cut to length, because torch 2.9 compiles `strict=False` as if it were True.
    inputs = {**dict(zip(patched.forward_parameters[: len(args)], args, strict=False)), **kwargs}
    family = patched.family
    found, timestep, prompt = (
        family.grids(patched.model_config, inputs),
        inputs.get(family.timestep),
        inputs.get(family.prompt),
    )
    positions = found.detach() if isinstance(found, torch.Tensor) else None
    sides = [side for grid in found for side in grid] if found is not None and positions is None else []
    if isinstance(timestep, (int, float)):
        inputs[family.timestep] = torch.as_tensor(timestep, device="cpu")
    if isinstance(prompt, (list, tuple)) and len(prompt) > 0:
        inputs[family.prompt] = prompt[0]
    return {name: x.detach() for name, x in inputs.items() if isinstance(x, torch.Tensor)}, sides, positions
