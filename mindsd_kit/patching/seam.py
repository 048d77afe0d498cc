"""Where the patch meets a diffusers model.

Each self-attention module gets a generated subclass whose `__call__` opens a TorchFunctionMode, which replaces
the SDPA call inside. Processors, `forward` and diffusers' hooks stay untouched, so LoRA, fused projections,
caches and offload work before and after patching. docs/architecture.md has the alternatives.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from mindsd_kit.patching import compiled, subclass
from mindsd_kit.patching.site import ALWAYS_DENSE, NATIVE, SdpaCall, Site, tag
from mindsd_kit.runtime.schedule import Settings


class _Mark(NamedTuple):
    """What a patched attention module carries."""

    site: Site
    layer: int
    layer_tag: torch.Tensor
    always_dense: bool  # torch.compile may branch on this, but not on the layer number


def install(model: Any, site: Site) -> None:
    family = site.family
    layers = list(enumerate(family.attention_modules(model, family.attention)))
    layers += [(ALWAYS_DENSE, module) for module in family.attention_modules(model, family.cross_attention)]
    for layer, module in layers:
        subclass.apply(module, _attention_methods)
        vars(module)["_mindsd_mark"] = _Mark(site, layer, tag(layer), layer == ALWAYS_DENSE)
    model._mindsd_site = site
    model._mindsd_hook = model.register_forward_pre_hook(_observe_inputs, with_kwargs=True)


def uninstall(model: torch.nn.Module) -> None:
    if vars(model).pop("_mindsd_site", None) is None:
        return
    vars(model).pop("_mindsd_hook").remove()
    for module in model.modules():
        if vars(module).pop("_mindsd_mark", None):
            subclass.undo(module)


def _observe_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    site = model._mindsd_site
    given = {**dict(zip(site.forward_parameters, args, strict=False)), **kwargs}
    inputs = [given.get(name) for name in ("timestep", *site.family.layout_inputs)]
    if not all(isinstance(x, torch.Tensor) for x in inputs):
        return  # The model will reject the call in its own words.
    timestep, *layout_inputs = (x.detach() for x in inputs if x is not None)
    if torch.compiler.is_compiling():
        compiled.observe(site.tag, timestep, layout_inputs)
    else:
        site.observe(timestep, layout_inputs)


def _attention_methods(base: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        mark = getattr(self, "_mindsd_mark", None)
        if mark is None:
            return base.__call__(self, *args, **kwargs)
        processor = self.processor
        parallel = getattr(processor, "_parallel_config", None) is not None
        # Under torch.compile, an opaque operator decides as it runs.
        deferred = torch.compiler.is_compiling() and not parallel and not mark.always_dense
        settings = None if deferred or mark.always_dense else mark.site.settings(mark.layer, parallel)
        kernel = _chosen_kernel(processor)
        if not (settings or deferred or (kernel == NATIVE and _on_npu(*args, *kwargs.values()))):
            return base.__call__(self, *args, **kwargs)

        # Other diffusers back ends never call SDPA, so the native one stands in for the length of this call.
        if kernel != NATIVE:
            choice, processor._attention_backend = processor._attention_backend, AttentionBackendName.NATIVE
        mode = _ReplaceSdpa(mark, settings, kernel)
        try:
            with mode:
                result = base.__call__(self, *args, **kwargs)
        finally:
            if kernel != NATIVE:
                processor._attention_backend = choice
        if settings and not mode.replaced:
            mark.site.fall_back(mark.layer, "the attention processor made no SDPA call")
        return result

    return {"__call__": __call__}


def _on_npu(*inputs: object) -> bool:
    return any(isinstance(x, torch.Tensor) and x.device.type == "npu" for x in inputs)


def _chosen_kernel(processor: Any) -> str:
    if not hasattr(processor, "_attention_backend"):
        return NATIVE
    choice = processor._attention_backend or _AttentionBackendRegistry._active_backend
    return choice.value if isinstance(choice, AttentionBackendName) else choice


class _ReplaceSdpa(subclass.Replace):
    def __init__(self, mark: _Mark, settings: Settings | None, kernel: str) -> None:
        super().__init__(F.scaled_dot_product_attention)
        self.mark, self.settings, self.kernel = mark, settings, kernel
        self.replaced = False

    def replacement(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        call = SdpaCall(*args, **kwargs).autocast()
        site = self.mark.site
        if torch.compiler.is_compiling():
            return compiled.attend(*call, site.tag, self.mark.layer_tag, self.kernel)
        if self.settings and call.is_self_attention():
            self.replaced = True
            if (out := site.attend(self.mark.layer, self.settings, call)) is not None:
                return out
        return site.attend_dense(call, self.kernel)
