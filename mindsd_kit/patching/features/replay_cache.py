"""`cache: {method: replay}`: skip whole calls of the denoiser, and correct those steps afterwards."""

import contextvars
import dataclasses
from typing import Any

import torch

from mindsd_kit.cache import placement
from mindsd_kit.cache.estimate import PsnrEstimate
from mindsd_kit.cache.tensors import tensors_in
from mindsd_kit.cache.window import EDITED, MODEL, PassRequest, Window
from mindsd_kit.patching import upstream
from mindsd_kit.patching.context import Generation, Pass, State
from mindsd_kit.patching.features.cache import Call, StepCache
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.schedule import MIN_STEPS_TO_CACHE, Step


class _Replay(State):
    """All denoisers of a pipeline share it, since they share the scheduler."""

    def __init__(self) -> None:
        self.window: Window | None = None
        self.estimate = PsnrEstimate()
        self.adapters: dict[StepCache, list[torch.nn.Module]] = {}

    def release(self) -> None:
        if self.window is not None:
            self.window.release()
        self.window, self.adapters = None, {}


class ReplayCache(StepCache):
    method = "replay"

    def cached(self, current: Pass, step: Step, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        generation, state = current.generation, current.generation.state(_Replay)
        if step.total < MIN_STEPS_TO_CACHE:
            generation.note(f"steps were not cached: a schedule needs {MIN_STEPS_TO_CACHE} steps to gain")
            return call(*args, **kwargs)
        names = self.patched.forward_parameters
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        latents = tensors_in([[arguments.get(name) for name in names], args, kwargs])[0]
        if not latents.is_floating_point():
            self.disable(current, "the model's input is discrete")
            return call(*args, **kwargs)
        if state.window is None:
            plan = self._placement(current, step)
            state.window = Window(plan, step.total, current.scheduler, state.estimate, generation.engine.note)
        context, layers = contextvars.copy_context(), self.patched.layer_count

        def run() -> Any:  # perhaps only during a later pass of the step
            generation.engine.count_cached(-1, -layers)
            return context.run(call, *args, **kwargs)

        generation.engine.count_cached(1, layers)
        asked = {MODEL: self.patched.name, **self._settings(current, state), **arguments}
        return state.window.answer(PassRequest(step.number, current.index or 0, latents, asked, run))

    def report(self, generation: Generation, report: Report) -> Report:
        estimate = generation.state(_Replay).estimate
        notes = (*report.notes, EDITED) if estimate.was_edited else report.notes
        return dataclasses.replace(report, notes=notes, cache_psnr=estimate.psnr())

    def _placement(self, current: Pass, step: Step) -> placement.Placement:
        first, last = self.protected(step)
        if self.cache.budget is None:
            return placement.Gate(self.cache.threshold or 0, step.total, first, last)
        budget = placement.Budget(self.cache.budget, step.total, first, last)
        if budget.count <= budget.fixed < step.total:
            current.generation.note(
                f"the {budget.fixed} steps that must run use up the cache's budget, so all others are predicted; "
                "raise the budget, or lower dense_first_steps and dense_last_steps"
            )
        return budget

    def _settings(self, current: Pass, state: _Replay) -> dict[str, Any]:
        """What a callback or a guider can change beside the arguments. It is known before a step's first pass."""
        if self not in state.adapters:
            state.adapters[self] = [module for module in current.model.modules() if _strengths(module)]
        guider = getattr(current.pipeline, "guider", None)
        is_guided = getattr(current.pipeline, "do_classifier_free_guidance", None)
        return {
            "guidance": repr((is_guided, getattr(guider, "num_conditions", None))),
            "an adapter's strength": repr([_strengths(module) for module in state.adapters[self]]),
        }


def _strengths(module: torch.nn.Module) -> list[Any]:
    """Of a LoRA layer, or of an IP-Adapter's processor."""
    scale = vars(module).get("scale")
    return [*upstream.adapter_settings(module), *(scale if isinstance(scale, list) else ())]
