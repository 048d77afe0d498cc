"""Puts into the report what has been done to a model's weights, such as quantising. That is no part of a patch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from mindsd_kit.patching import upstream
from mindsd_kit.patching.context import Generation, Pass
from mindsd_kit.patching.patch_state import PipelineFeature
from mindsd_kit.patching.patched_model import Feature

_NOTE = "_mindsd_weights_note"


def set_note(model: torch.nn.Module, text: str) -> None:
    vars(model)[_NOTE] = text


def note_of(model: object) -> str | None:
    return getattr(upstream.uncompiled(model), "__dict__", {}).get(_NOTE)


class WeightsNote(Feature):
    """For a bare model."""

    def begin_pass(self, current: Pass) -> None:
        if note := note_of(current.model):
            current.generation.note(f"{self.patched.name}: {note}")


class ComponentsNote(PipelineFeature):
    @contextlib.contextmanager
    def during(self, generation: Generation, pipeline: Any) -> Iterator[None]:
        for name, part in pipeline.components.items():
            if note := note_of(part):
                generation.note(f"{name}: {note}")
        yield
