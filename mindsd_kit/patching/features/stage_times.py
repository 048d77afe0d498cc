"""`seconds_by_stage`: the time before the denoiser's first pass, from there to its last, and after that."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mindsd_kit.patching import upstream
from mindsd_kit.patching.context import Generation, Pass, State
from mindsd_kit.patching.patch_state import PipelineFeature
from mindsd_kit.patching.patched_model import Feature
from mindsd_kit.sparse.report import STAGES, Report


class _HostClock:
    def mark(self) -> Any:
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        return end - start


class _DeviceClock(_HostClock):
    """The host runs ahead of the device. An event is stamped when the device reaches it, and nothing waits for that."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._device = module, device

    def mark(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record(self._module.current_stream(self._device))
        return event

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000


def _clock_for(device: torch.device) -> _HostClock:
    module: Any = getattr(torch, device.type) if device.type in ("cuda", "npu", "xpu") else None
    return _DeviceClock(module, device) if hasattr(module, "Event") and module.is_available() else _HostClock()


class _Timeline(State):
    def __init__(self) -> None:
        self.clock: _HostClock | None = None  # None outside a patched pipeline's call
        self.starts: list[tuple[str, Any]] = []  # each stage, and its first moment
        self.window: int | None = None
        self.pass_end: Any = None
        self.is_whole = False

    def start(self, stage: str, moment: Any) -> None:
        if self.pass_end is not None:  # A long video decodes between its windows too.
            self.starts.append(("decode", self.pass_end))
        self.starts.append((stage, moment))


class StageTimes(PipelineFeature):
    @contextlib.contextmanager
    def during(self, generation: Generation, pipeline: Any) -> Iterator[None]:
        timeline = generation.state(_Timeline)
        timeline.clock = clock = _clock_for(upstream.device_of(pipeline))
        timeline.start("encode", clock.mark())
        yield
        timeline.start("", clock.mark())
        timeline.is_whole = timeline.pass_end is not None  # Passes inside a compiled graph are not seen.

    def report(self, generation: Generation, report: Report) -> Report:
        timeline, seconds = generation.state(_Timeline), dict.fromkeys(STAGES, 0.0)
        if timeline.clock is None or not timeline.is_whole:
            return report
        for (stage, start), (_, end) in itertools.pairwise(timeline.starts):
            seconds[stage] += timeline.clock.seconds(start, end)
        return dataclasses.replace(report, seconds_by_stage=seconds)


class PassTimes(Feature):
    """Marks where denoising begins and ends, for `StageTimes`."""

    def around(self, current: Pass, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        timeline = current.generation.state(_Timeline)
        if timeline.clock is None:
            return call(*args, **kwargs)
        if timeline.window != current.window:
            timeline.window = current.window
            timeline.start("denoise", timeline.clock.mark())
        output = call(*args, **kwargs)
        timeline.pass_end = timeline.clock.mark()
        return output
