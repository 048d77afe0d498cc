"""Swaps exact, faster operators into transformers' Swin and SAM-style vision encoders."""

import dataclasses
from collections import Counter
from typing import Any

import torch

from mindsd_kit import subclass
from mindsd_kit.layers.rel_pos import rel_pos_attention
from mindsd_kit.layers.rolling import roll
from mindsd_kit.models import Family
from mindsd_kit.patching import upstream
from mindsd_kit.patching.context import Generation
from mindsd_kit.patching.patch_state import Patch
from mindsd_kit.patching.patched_model import Feature, PatchedModel
from mindsd_kit.sparse.report import Report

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


def patched_model_for(encoder: torch.nn.Module, patch: Patch) -> PatchedModel:
    """An encoder has no layers to make sparse and no steps, so this is its only feature."""
    patched = PatchedModel("encoder", encoder, Family([], lambda config, inputs: None), patch)
    patched.features, patched.is_vision = [VisionSwaps(patched)], True
    return patched


class VisionSwaps(Feature):
    def install(self, model: Any) -> None:
        modules = swappable(model)
        for module, methods in modules.items():
            # After collecting attention maps, transformers 4 leaves `forward` on the instance, which would hide ours.
            if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
                del module.forward
            subclass.apply(module, methods)
            vars(module)[_MARK] = True
        self._counts = Counter(
            "roll" if x is _rolling_methods else "relative-position attention" for x in modules.values()
        )

    def remove(self, model: Any) -> None:
        for module, methods in swappable(model).items():
            vars(module).pop(_MARK, None)
            subclass.undo(module, methods)

    def report(self, generation: Generation, report: Report) -> Report:
        notes = (f"{name} is swapped into {count} layers" for name, count in self._counts.items())
        return dataclasses.replace(report, notes=(*notes, *report.notes))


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
    return not torch.compiler.is_compiling() and upstream.is_recording_attentions(module)
