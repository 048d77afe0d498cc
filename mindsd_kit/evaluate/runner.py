"""Borrows a user's pipeline, and runs timed generations on it."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mindsd_kit.attributes import overridden
from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, ConfigError, UnsupportedModelError
from mindsd_kit.evaluate.environment import environment
from mindsd_kit.evaluate.pass_times import Kind, Passes
from mindsd_kit.generation.pipeline_call import PipelineCall, pixels_of, seeded
from mindsd_kit.models import is_denoiser, unsupported
from mindsd_kit.parallel import groups
from mindsd_kit.patching import upstream
from mindsd_kit.patching.api import patch, set_aside
from mindsd_kit.patching.patch_state import Patch

# Is given one pass through a denoising model, to run and return the result of.
Around = Callable[[Callable[[], Any]], Any]
# Is given the pipeline and its arguments, and is entered for the length of that call.
Guard = Callable[[Any, dict[str, Any]], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class Seconds:
    denoising: float  # from the start of the first pass through the model to the end of the last
    total: float
    encoding: float = 0  # before the first pass

    def by_stage(self) -> dict[str, float]:
        rest = max(self.total - self.encoding - self.denoising, 0)
        return {"encode": self.encoding, "denoise": self.denoising, "decode": rest}


class TimedRun(NamedTuple):
    pixels: np.ndarray  # float32 [samples, frames, height, width, channels]
    seconds: Seconds  # by the clock
    passes: Passes


class _Times(NamedTuple):
    marks: list[float]  # the start and the end of each pass
    passes: Passes


class _Enough(BaseException):
    """Ends a warm-up. No Exception, so that a pipeline's own handlers let it through."""


class Runner:
    def __init__(self, pipe: Any, guard: Guard = lambda *_: contextlib.nullcontext()) -> None:
        parts = getattr(pipe, "components", None)
        if not isinstance(parts, Mapping) or not callable(pipe):
            raise UnsupportedModelError(f"pipe must be a whole diffusers pipeline, not {type(pipe).__name__}")
        refuse_several_processes()
        self.pipe, self._guard = pipe, guard
        denoisers = (part for name, part in parts.items() if is_denoiser(name, upstream.uncompiled(part)))
        self._called = list(dict.fromkeys(denoisers))
        self._activity: Counter[Hashable] = Counter()  # of the patch that is in place
        self._has_own_cache = False
        self.models: list[Any] = list(dict.fromkeys(map(upstream.uncompiled, self._called)))
        if not self.models:
            raise unsupported(type(parts.get("transformer", parts.get("unet", pipe))).__name__)
        self.device = upstream.device_of(pipe, self.models[0].device)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        with set_aside(self.pipe):
            self._has_own_cache = any(upstream.cache_config(m) or upstream.has_cache_dit(m) for m in self.models)
            yield

    @contextlib.contextmanager
    def patched(self, config: Config) -> Iterator[Patch]:
        refuse_parallelism(config)
        with patch(self.pipe, config) as handle:
            self._activity = handle._engine.activity
            yield handle._engine

    def environment(self) -> dict[str, Any]:
        return {**environment([self.device]), "dtype": str(self.models[0].dtype).removeprefix("torch.")}

    def clock(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def generate(self, call: PipelineCall) -> TimedRun:
        times = _Times([], {})
        started = self.clock()
        output = self._run(call, lambda forward: forward(), times)
        total = self.clock() - started
        if not times.marks:
            raise ArgumentError(f"{type(self.pipe).__name__} never ran its model; ask for at least one step")
        seconds = Seconds(times.marks[-1] - times.marks[0], total, times.marks[0] - started)
        return TimedRun(pixels_of(output, type(self.pipe).__name__), seconds, times.passes)

    def warm_up(self, call: PipelineCall, passes: int = 3, around: Around = lambda forward: forward()) -> Passes:
        """Start a generation, and stop it after a few passes: three outvote a first one that is slow."""
        turns, times = iter(range(passes)), _Times([], {})

        def counted(forward: Callable[[], Any]) -> Any:
            if next(turns, None) is None:
                raise _Enough
            return around(forward)

        with contextlib.suppress(_Enough), overridden(self.pipe, upstream.PROGRESS_BAR, {"disable": True}):
            self._run(call, counted, times)
        return times.passes

    def _time_pass(self, model: int, around: Around, times: _Times, forward: Any) -> Any:
        if len(times.marks) % 2:  # A cache may call the model from within a pass.
            return forward()
        before, weights_on = self._activity.copy(), next(self._called[model].parameters()).device
        times.marks.append(self.clock())
        result = around(forward)
        times.marks.append(self.clock())
        calls = self._activity - before
        dense = calls.pop("dense", 0)
        # A pass that fetches offloaded weights is a kind of its own. So is each one under the user's own cache.
        details = (frozenset(calls.items()), weights_on, len(times.marks) * self._has_own_cache)
        kind = Kind(model, _shapes([*forward.args, *forward.keywords.values()]), calls.total(), dense, details)
        times.passes.setdefault(kind, []).append(times.marks[-1] - times.marks[-2])
        return result

    def _run(self, call: PipelineCall, around: Around, times: _Times) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded(call.seed, self.device))
            for index, model in enumerate(self._called):
                timed = functools.partial(self._time_pass, index, around, times)
                stack.enter_context(upstream.around_calls(model, timed))
            arguments = call.fresh_arguments(self.pipe)
            stack.enter_context(self._guard(self.pipe, arguments))
            try:
                return self.pipe(**arguments)
            except BaseException:
                # What a pipeline does at its end: offload the models, and empty their caches.
                getattr(self.pipe, "maybe_free_model_hooks", lambda: None)()
                raise


def refuse_several_processes() -> None:
    if (size := groups.world_size()) > 1:
        raise ArgumentError(f"compare and tune run in one process, and there are {size}; start without torchrun")


def refuse_parallelism(config: Config) -> None:
    if config.ulysses > 1:
        raise ConfigError(f"ulysses: {config.ulysses} cannot be measured in one process; write 1 for compare and tune")
    for key in ("guidance_parallel", "shard_weights"):
        if getattr(config, key):
            raise ConfigError(f"{key}: true cannot be measured in one process; write false for compare and tune")


def _shapes(value: object) -> Hashable:
    return tuple(map(_shapes, value)) if isinstance(value, list | tuple) else getattr(value, "shape", None)


def require_finite(generation: TimedRun, which: str) -> TimedRun:
    if not np.isfinite(generation.pixels).all():
        raise ArgumentError(f"the {which} result is not finite; run the model in bfloat16 or float32")
    return generation
