"""Where the patch meets a diffusers model.

Each self-attention module gets a generated subclass whose `__call__` opens a TorchFunctionMode, which replaces
the SDPA call inside. Processors, `forward` and diffusers' hooks stay untouched, so LoRA, fused projections,
caches and offload work before and after patching. docs/architecture.md has the alternatives.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from mindsd_kit.patching import compiled, subclass, ulysses
from mindsd_kit.patching.calls import SdpaCall, Split, most_tokens
from mindsd_kit.patching.families import find_modules
from mindsd_kit.patching.site import ALWAYS_DENSE, NATIVE, NO_SDPA, Site, tag
from mindsd_kit.runtime.schedule import Settings


class _Mark(NamedTuple):
    """What a patched attention module carries."""

    site: Site
    layer: int
    layer_tag: torch.Tensor
    always_dense: bool  # torch.compile may branch on this, but not on the layer number


def install(model: Any, site: Site) -> None:
    layers = list(enumerate(find_modules(model, site.family.self_attention)))
    layers += [(ALWAYS_DENSE, module) for module in find_modules(model, site.family.cross_attention)]
    for layer, module in layers:
        subclass.apply(module, _attention_methods)
        vars(module)["_mindsd_mark"] = _Mark(site, layer, tag(layer), layer == ALWAYS_DENSE)
    model._mindsd_site = site
    model._mindsd_hooks = (
        model.register_forward_pre_hook(_observe_inputs, with_kwargs=True),
        model.register_forward_hook(_finish_forward),
    )


def installed_site(model: torch.nn.Module) -> Site | None:
    return vars(model).get("_mindsd_site")


def uninstall(model: torch.nn.Module) -> None:
    del model._mindsd_site
    for hook in vars(model).pop("_mindsd_hooks"):
        hook.remove()
    for module in model.modules():
        if vars(module).pop("_mindsd_mark", None):
            subclass.undo(module)


def _observe_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    site = model._mindsd_site
    # Cut to length, because torch 2.9 compiles `strict=False` as if it were True.
    inputs = {**dict(zip(site.forward_parameters[: len(args)], args, strict=False)), **kwargs}
    found, timestep = site.family.grids(site.model_config, inputs), inputs.get(site.family.timestep)
    positions = found.detach() if isinstance(found, torch.Tensor) else None
    sides = [side for grid in found for side in grid] if found is not None and positions is None else []
    timestep = None if timestep is None else torch.as_tensor(timestep).detach()
    if torch.compiler.is_compiling():
        compiled.observe(site.tag, timestep, sides, positions)
    else:
        if ulysses.context_of(model) is not None:
            ulysses.check_processors(model)
        site.observe(timestep, sides, positions)


def _finish_forward(model: Any, *_: object) -> None:
    # A ControlNet may borrow the model's blocks between its passes. Gradient checkpointing does too, but with cause.
    if not torch.compiler.is_compiling() and not torch.is_grad_enabled():
        model._mindsd_site.end_forward()
    if (context := ulysses.context_of(model)) is not None:
        torch.compiler.disable(model._mindsd_site.engine.pool_report)(
            functools.partial(ulysses.gather, context=context)
        )


def _attention_methods(base: Any) -> dict[str, Any]:
    inherited = base.__call__  # looked up here, because Dynamo treats some diffusers classes as opaque

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        mark = getattr(self, "_mindsd_mark", None)
        if mark is None:
            return inherited(self, *args, **kwargs)
        processor: Any = getattr(self, "processor", None)
        context = ulysses.context_of(processor)
        split = Split() if context is None else Split(context.ulysses_degree, context.ring_degree)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]

        # Under torch.compile, an opaque operator decides as it runs. Otherwise a dense call leaves here, untouched.
        deferred = torch.compiler.is_compiling() and split.ring == 1 and not mark.always_dense
        settings = None
        if not deferred and not mark.always_dense:
            tokens = most_tokens(tensors) if context is None else math.inf
            settings = mark.site.settings(mark.layer, tokens, tensors[0].device if tensors else None, split)
        kernel = _chosen_kernel(processor)
        if not (settings or deferred or (kernel == NATIVE and any(x.device.type == "npu" for x in tensors))):
            return inherited(self, *args, **kwargs)

        # Other diffusers back ends never call SDPA, so the native one stands in for the length of this call.
        if kernel != NATIVE:
            choice, processor._attention_backend = processor._attention_backend, AttentionBackendName.NATIVE
        mode = _ReplaceSdpa(mark, settings, kernel, split)
        try:
            with mode:
                result = inherited(self, *args, **kwargs)
        finally:
            if kernel != NATIVE:
                processor._attention_backend = choice
        if settings and mode.projected and not mode.replaced:  # With no projection either, a cache answered.
            mark.site.fall_back(mark.layer, NO_SDPA)
        elif deferred and mode.projected and not mode.replaced:
            compiled.note_bypass(mark.site.tag, mark.layer_tag, [x.detach() for x in tensors], split.ulysses)
        return result

    return {"__call__": __call__}


def _chosen_kernel(processor: Any) -> str:
    if not hasattr(processor, "_attention_backend"):
        return NATIVE
    choice = processor._attention_backend or _AttentionBackendRegistry._active_backend
    return choice.value if isinstance(choice, AttentionBackendName) else choice


class _ReplaceSdpa(subclass.Replace):
    def __init__(self, mark: _Mark, settings: Settings | None, kernel: str, split: Split) -> None:
        super().__init__(F.scaled_dot_product_attention)
        self.mark, self.settings, self.kernel, self.split = mark, settings, kernel, split
        self.projected = self.replaced = False

    def __torch_function__(self, func: Any, *call: Any, **named: Any) -> Any:
        if func is F.linear:
            self.projected = True
        return super().__torch_function__(func, *call, **named)

    def replacement(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        call = SdpaCall(*args, **kwargs).autocast()
        site = self.mark.site
        if torch.compiler.is_compiling():
            self.replaced = self.replaced or call.is_self_attention()
            return compiled.attend(*call, site.tag, self.mark.layer_tag, self.kernel, self.split.ulysses)
        if self.settings and call.is_self_attention():
            self.replaced = True
            if (out := site.attend(self.mark.layer, self.settings, call, self.split)) is not None:
                return out
        return site.attend_dense(call, self.kernel)
