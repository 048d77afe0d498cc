"""Swaps exact, faster operators into transformers' Swin and SAM-style vision encoders."""

import sys
from collections import Counter
from typing import Any

import torch

from mindsd_kit.layers.rel_pos import rel_pos_attention
from mindsd_kit.layers.rolling import roll
from mindsd_kit.patching import subclass

_ROLLING_LAYERS = {"SwinLayer", "Swin2SRLayer", "Swinv2Layer"}
_SAM_ATTRIBUTES = ("get_decomposed_rel_pos", "qkv", "proj", "rel_pos_h", "rel_pos_w", "num_attention_heads")
_MARK = "_mindsd_swapped"


def swappable(model: torch.nn.Module) -> dict[torch.nn.Module, subclass.Methods]:
    found: dict[torch.nn.Module, subclass.Methods] = {}
    for module in model.modules():
        if any(cls.__name__ in _ROLLING_LAYERS for cls in type(module).__mro__):
            found[module] = _rolling_methods
        elif all(hasattr(module, name) for name in _SAM_ATTRIBUTES):
            found[module] = _rel_pos_methods
    return found


def install(model: torch.nn.Module) -> tuple[str, ...]:
    """Swap the operators in, and say which."""
    modules = swappable(model)
    for module, methods in modules.items():
        # After collecting attention maps, transformers 4 leaves `forward` on the instance, where it would hide ours.
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
        subclass.apply(module, methods)
        vars(module)[_MARK] = True
    names: dict[subclass.Methods, str] = {_rolling_methods: "roll", _rel_pos_methods: "relative-position attention"}
    return tuple(f"{names[methods]} is swapped into {n} layers" for methods, n in Counter(modules.values()).items())


def uninstall(model: torch.nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop(_MARK, False):
            subclass.undo(module)


class _ReplaceRoll(subclass.Replace):
    def replacement(self, input: torch.Tensor, shifts: Any, dims: Any = None) -> torch.Tensor:
        return roll(input, shifts, dims)


def _rolling_methods(base: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, _MARK) or not self.shift_size or torch.compiler.is_compiling():
            return base.__call__(self, *args, **kwargs)
        with _ReplaceRoll(torch.roll):
            return base.__call__(self, *args, **kwargs)

    return {"__call__": __call__}


def _rel_pos_methods(base: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: torch.Tensor, output_attentions: bool | None = None) -> Any:
        needs_probabilities = output_attentions or _recording_attentions(self) or (self.training and self.dropout)
        if needs_probabilities or not hasattr(self, _MARK):
            return base.forward(self, hidden_states, output_attentions)
        tables = (self.rel_pos_h, self.rel_pos_w)
        return self.proj(rel_pos_attention(self.qkv(hidden_states), self.num_attention_heads, tables)), None

    return {"forward": forward}


def _recording_attentions(module: torch.nn.Module) -> bool:
    """transformers collects `output_attentions` without telling the module: version 4 with a wrapper, 5 with hooks."""
    if torch.compiler.is_compiling():
        return False
    if "make_capture_wrapper" in getattr(getattr(module.forward, "__code__", None), "co_qualname", ""):
        return True
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())
