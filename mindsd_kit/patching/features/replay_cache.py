"""`cache: {method: replay}`: predict the blocks' residual on skipped steps, and correct those steps afterwards."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from mindsd_kit.arguments import is_autocasting
from mindsd_kit.cache import placement
from mindsd_kit.cache.forecast import Forecast
from mindsd_kit.cache.nested import map_nested, tensors_in
from mindsd_kit.cache.replay import EDITED, Replay, with_latents
from mindsd_kit.cache.tape import Redo, untaped
from mindsd_kit.patching.block_stack import Cut
from mindsd_kit.patching.context import Generation, Pass
from mindsd_kit.patching.features.cache import CacheState, Call, StepCache, branch_of
from mindsd_kit.patching.features.guidance import turn_of
from mindsd_kit.sparse.report import Report

_NO_REPLAY = "cached steps were predicted without replay: {}"


class ReplayCache(StepCache):
    method = "replay"

    def cached(self, current: Pass, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, position = current.step, current.index
        assert step is not None
        assert position is not None
        if step.total < placement.MIN_STEPS:
            current.generation.note(f"steps were not cached: a schedule needs {placement.MIN_STEPS} steps to gain")
            return call(*args, **kwargs)

        forecast, replay = self.state(current, lambda: self._begin_window(current))
        if forecast.switches_to(self):
            replay.drop_gap()  # The other expert's last steps have no residual after them, and it may be offloaded.
        args, kwargs = untaped((args, kwargs))  # from a second scheduler, such as one for audio
        turn, pair = turn_of(current), self.patched.pair
        branch, latents = (branch_of(current), turn), self._latents(args, kwargs)
        is_computed = forecast.is_due(step.number, branch, latents, self.patched.agree_across_branches)
        cut = Cut(current.model)
        if not is_computed and forecast.knows(branch):
            output = cut.skip(*forecast.at(branch, position)).run(call, args, kwargs)
        elif pair is not None and turn not in (None, pair.rank):  # Other ranks run it, and add its statistics.
            output = call(*args, **kwargs)
            forecast.learn(branch, position, [], False, latents, latents.new_zeros(()))
        else:
            output = cut.run(call, args, kwargs)
            if not self.was_cut(current, cut):
                return output
            forecast.learn(branch, position, cut.found, cut.has_base, latents, tensors_in(output)[0])
        self.count(current, was_skipped=cut.given is not None)
        redo = self._redo(current.model, forecast.later(branch, position), latents, call, args, kwargs)
        if step.number + 1 == step.total:  # The VAE needs the memory, and nothing tells that a user's loop is over.
            forecast.forget(branch)
        return replay.watch(output, redo, position, is_computed)

    def report(self, generation: Generation, report: Report) -> Report:
        if not any(map(bool, generation.state(CacheState).records.get(EDITED, ()))):
            return report
        return dataclasses.replace(report, notes=(*report.notes, _NO_REPLAY.format(EDITED)))

    def _begin_window(self, current: Pass) -> tuple[Forecast, Replay]:
        assert current.step is not None
        generation, ends = current.generation, (current.step.total, *self.protected(current.step))
        chooser: placement.Chooser
        if self.cache.budget is None:
            chooser = placement.Gate(self.cache.threshold or 0, *ends)
        else:
            chooser = placement.Budget(self.cache.budget, *ends)
            if chooser.count <= chooser.fixed < current.step.total:
                generation.note(
                    f"the {chooser.fixed} steps that must run use up the cache's budget, so all others are predicted; "
                    "raise the budget, or lower dense_first_steps and dense_last_steps"
                )
        engine, edits = generation.engine, generation.state(CacheState).records.setdefault(EDITED, [])
        replay = Replay(current.scheduler, lambda reason: engine.note(_NO_REPLAY.format(reason)), edits)
        return Forecast(chooser), replay

    def _latents(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """The model's first tensor argument."""
        return tensors_in([args, [kwargs.get(name) for name in self.patched.forward_parameters], kwargs])[0]

    @staticmethod
    def _redo(
        model: Any,
        residuals: Callable[[], tuple[list[torch.Tensor], bool]],
        model_input: torch.Tensor,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Redo:
        """The same pass without its blocks, to run later from inside the scheduler's step."""
        # Only the blocks' loop reads a ControlNet's hints, and each is as large as a residual.
        kwargs = {name: x for name, x in kwargs.items() if "controlnet" not in name}
        context, device = contextvars.copy_context(), model_input.device.type
        casts = is_autocasting(device)
        dtype = torch.get_autocast_dtype(device) if casts else None

        def redo(latents: torch.Tensor, earlier: torch.Tensor) -> Any:
            moved = with_latents(model_input, latents, earlier)
            arguments = map_nested(lambda x: moved if x is model_input else x, (args, kwargs))
            with torch.autocast(device, dtype) if casts else contextlib.nullcontext():
                return context.run(lambda: Cut(model).skip(*residuals()).run(call, *arguments))

        return redo
