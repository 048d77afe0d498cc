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
from mindsd_kit.patching.site import NATIVE, SdpaCall, Site, tag
from mindsd_kit.runtime.schedule import Settings


class _Mark(NamedTuple):
    """What a patched attention module carries."""

    site: Site
    layer: int
    layer_tag: torch.Tensor


def install(model: Any, site: Site) -> None:
    for layer, module in enumerate(site.family.attention_modules(model)):
        subclass.apply(module, _attention_methods)
        vars(module)["_mindsd_mark"] = _Mark(site, layer, tag(layer))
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
        compiling = torch.compiler.is_compiling()
        settings = None if compiling and not parallel else mark.site.settings(mark.layer, parallel)
        if settings is None and (parallel or not compiling):
            return base.__call__(self, *args, **kwargs)

        # Other diffusers back ends never call SDPA, so the native one stands in for the length of this call.
        kernel = _chosen_kernel(processor)
        if kernel != NATIVE:
            choice, processor._attention_backend = processor._attention_backend, AttentionBackendName.NATIVE
        mode = _ReplaceSdpa(mark, settings, kernel)
        try:
            with mode:
                result = base.__call__(self, *args, **kwargs)
        finally:
            if kernel != NATIVE:
                processor._attention_backend = choice
        if not compiling and not mode.replaced:
            mark.site.fall_back(mark.layer, "the attention processor made no SDPA call")
        return result

    return {"__call__": __call__}


def _chosen_kernel(processor: Any) -> str:
    if not hasattr(processor, "_attention_backend"):
        return NATIVE
    choice = processor._attention_backend or _AttentionBackendRegistry._active_backend
    return choice.value if isinstance(choice, AttentionBackendName) else choice


class _ReplaceSdpa(subclass.Replace):
    """Without settings, the call is being compiled, and an opaque operator decides when it runs."""

    def __init__(self, mark: _Mark, settings: Settings | None, kernel: str) -> None:
        super().__init__(F.scaled_dot_product_attention)
        self.mark, self.settings, self.kernel = mark, settings, kernel
        self.replaced = False

    def replacement(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        call = SdpaCall(*args, **kwargs).autocast()
        if call.query.ndim != 4 or call.query.shape[2] != call.key.shape[2]:
            return call.run_dense(self.kernel)  # an adapter's cross-attention
        site, layer, layer_tag = self.mark
        if self.settings is None:
            return compiled.attend(*call, site.tag, layer_tag, self.kernel)
        self.replaced = True
        out = site.attend(layer, self.settings, call)
        return call.run_dense(self.kernel) if out is None else out
