"""What one call of `patch` keeps: its models, and the features that act on the pipeline as a whole."""

import contextlib
import copy
import dataclasses
import weakref
from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.patching.context import Generation
from mindsd_kit.patching.patched_model import Feature, PatchedModel
from mindsd_kit.patching.tracker import Tracker
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.schedule import Step


class PipelineFeature:
    """One thing that a patch does to a pipeline rather than to a denoiser. A bare model's patch has none.

    Like a `Feature`, it keeps no reference to the pipeline or its components.
    """

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def wanted(cls, config: Config) -> bool:
        return True

    def check(self, pipeline: Any) -> None:
        """Raise unless it can be installed. Nothing has changed yet."""

    def install(self, pipeline: Any) -> None:
        pass

    def remove(self, pipeline: Any) -> None:
        """It is also called after an `install` that failed halfway."""

    def during(self, generation: Generation, pipeline: Any) -> contextlib.AbstractContextManager[object]:
        """Entered for the length of each call of the pipeline, from the prompt to the decoded result."""
        return contextlib.nullcontext()

    def report(self, generation: Generation, report: Report) -> Report:
        return report


class Patch(Tracker):
    """It holds no model, so a dropped pipeline is freed while its handle lives."""

    def __init__(self, config: Config, pipeline: object | None) -> None:
        super().__init__(config, pipeline)
        self.features: list[PipelineFeature] = []
        self.patched_models: dict[str, PatchedModel] = {}
        self.models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # all that it has ever been on
        self.left_alone: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # the other components at that time

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        """A copied model is patched in the same way, and shares nothing with the original."""
        copied = memo[id(self)] = Patch(self.config, memo.get(id(self.pipeline)))
        copied.is_bare, copied._scheduler = self.is_bare, copy.deepcopy(self._scheduler, memo)
        if copied.pipeline is not None:
            copied.features = copy.deepcopy(self.features, memo)
            copied.left_alone.update(copy.deepcopy(list(self.left_alone), memo))
        return copied

    @property
    def step(self) -> Step | None:
        return self.generation.engine.step

    def report(self) -> Report:
        generation = self.generation
        report = generation.report()
        features: list[Feature | PipelineFeature] = [
            feature for patched in self.patched_models.values() for feature in patched.features
        ]
        for feature in features + self.features:
            report = feature.report(generation, report)
        return dataclasses.replace(report, notes=tuple(dict.fromkeys(report.notes)))


def patch_of(pipeline: object) -> Patch | None:
    """The Patch that was made for this very pipeline."""
    return getattr(pipeline, "__dict__", {}).get("_mindsd_patch")
