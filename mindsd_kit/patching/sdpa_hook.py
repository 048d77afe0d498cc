"""Intercepts the SDPA calls of a diffusers model.

Each self-attention module gets a generated subclass whose `__call__` opens a TorchFunctionMode, which replaces
the SDPA call inside. Processors, `forward` and diffusers' hooks stay untouched, so LoRA, fused projections,
caches and offload work before and after patching. docs/architecture.md has the alternatives.
"""

import math
import threading
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit import subclass
from mindsd_kit.models import find_modules
from mindsd_kit.models.sdpa_call import SdpaCall, most_tokens
from mindsd_kit.patching import attention, compiled, dense, upstream
from mindsd_kit.patching.attention import ALWAYS_DENSE, NO_SDPA, Degrees
from mindsd_kit.patching.patched_model import PatchedModel, tag
from mindsd_kit.patching.upstream import NATIVE
from mindsd_kit.sparse.schedule import Settings

# No attention is computed without one of these, and no cache needs one to answer.
_PRODUCTS = (
    *(F.linear, F.conv1d, F.softmax, torch.matmul, torch.bmm, torch.baddbmm, torch.addmm, torch.einsum),
    *(torch.softmax, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.softmax),
)
_KERNEL_SWAP = threading.RLock()


class _Mark(NamedTuple):
    """What a patched attention module carries."""

    patched: PatchedModel
    layer: int
    layer_tag: torch.Tensor
    always_dense: bool  # torch.compile may branch on this, but not on the layer number


def install(model: Any, patched: PatchedModel) -> None:
    layers = list(enumerate(find_modules(model, patched.family.self_attention)))
    layers += [(ALWAYS_DENSE, module) for module in find_modules(model, patched.family.cross_attention)]
    for layer, module in layers:
        subclass.apply(module, _attention_methods)
        vars(module)["_mindsd_mark"] = _Mark(patched, layer, tag(layer), layer == ALWAYS_DENSE)


def remove(model: torch.nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop("_mindsd_mark", None):
            subclass.undo(module, _attention_methods)


def _attention_methods(base: Any) -> dict[str, Any]:
    inherited = base.__call__  # looked up here, because Dynamo treats some diffusers classes as opaque

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        mark = getattr(self, "_mindsd_mark", None)
        if mark is None or mark.patched.family.stands_aside(kwargs):
            return inherited(self, *args, **kwargs)
        if torch.compiler.is_compiling() or not upstream.has_chosen_kernel(getattr(self, "processor", None)):
            return _call(inherited, self, mark, args, kwargs)
        with _KERNEL_SWAP:  # Another thread must not take the stand-in for the user's choice.
            return _call(inherited, self, mark, args, kwargs)

    return {"__call__": __call__}


def _call(inherited: Any, module: Any, mark: _Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    processor: Any = getattr(module, "processor", None)
    context = upstream.context_of(processor)
    degrees = Degrees() if context is None else Degrees(context.ulysses_degree, context.ring_degree)
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]

    # Under torch.compile or our own Ulysses, the SDPA call decides. Otherwise a dense call leaves here, untouched.
    deferred = (
        (torch.compiler.is_compiling() or mark.patched.exchange is not None)
        and degrees.ring == 1
        and not mark.always_dense
    )
    settings = None
    if not deferred and not mark.always_dense:
        tokens = most_tokens(tensors) if context is None else math.inf
        settings = attention.settings_for(
            mark.patched, mark.layer, tokens, tensors[0].device if tensors else None, degrees
        )
    kernel = upstream.chosen_kernel(processor)
    if not (
        settings
        or deferred
        or (degrees.ring == 1 and dense.takes_over(mark.patched, kernel, tensors, not mark.always_dense))
    ):
        return inherited(module, *args, **kwargs)

    # Other diffusers back ends never call SDPA, so the native one stands in for the length of this call.
    if kernel != NATIVE:
        choice = upstream.swap_kernel(processor, upstream.NATIVE_BACKEND)
    mode = _ReplaceSdpa(mark, settings, kernel, degrees)
    try:
        with mode:
            result = inherited(module, *args, **kwargs)
    finally:
        if kernel != NATIVE:
            upstream.swap_kernel(processor, choice)
    # A cache that answers in the processor's place has wrapped `forward`.
    if not mode.replaced and (mode.multiplied or "forward" not in module.__dict__):
        if settings:
            attention.fall_back(mark.patched, mark.layer, NO_SDPA)
        elif deferred:
            compiled.note_bypass(mark.patched.tag, mark.layer_tag, [x.detach() for x in tensors], degrees.ulysses)
    return result


class _ReplaceSdpa(subclass.Replace):
    def __init__(self, mark: _Mark, settings: Settings | None, kernel: str, degrees: Degrees) -> None:
        super().__init__(F.scaled_dot_product_attention)
        self.mark, self.settings, self.kernel, self.degrees = mark, settings, kernel, degrees
        self.multiplied = self.replaced = False

    def __torch_function__(self, func: Any, *call: Any, **named: Any) -> Any:
        if not self.multiplied:
            for product in _PRODUCTS:
                self.multiplied = self.multiplied or func is product
        return super().__torch_function__(func, *call, **named)

    def replacement(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        call = SdpaCall(*args, **kwargs).autocast()
        patched, is_self = self.mark.patched, not self.mark.always_dense and call.is_self_attention()
        self.replaced = self.replaced or is_self
        if torch.compiler.is_compiling():
            return compiled.attend(*call, patched.tag, self.mark.layer_tag, self.kernel, self.degrees.ulysses)
        if patched.exchange is not None:
            return attention.answer(patched, self.mark.layer, call, self.kernel, self.degrees)
        out = None
        if self.settings and is_self:
            out = attention.attend(patched, self.mark.layer, self.settings, call, self.kernel, self.degrees)
        return dense.attend(patched, call, self.kernel, is_self) if out is None else out
