"""How much of an unpatched model's time goes to the self-attention kernel, which is all that sparsity can save."""

import contextlib
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.models import family_of, find_modules
from mindsd_kit.patching.upstream import attention_backends
from mindsd_kit.subclass import Replace


class _KernelTimer(Replace):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(F.scaled_dot_product_attention)
        self._clock = clock
        self._counting = False
        self._seconds = 0.0
        self.shares: list[float] = []

    def count(self, counting: bool, *_: object) -> None:
        self._counting = counting

    def replacement(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.time_kernel(self.function, *args, **kwargs)

    def time_kernel(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._counting:
            return kernel(*args, **kwargs)
        self._counting, started = False, self._clock()  # A diffusers back end may call SDPA in turn.
        result = kernel(*args, **kwargs)
        self._seconds += self._clock() - started
        self._counting = True
        return result

    def time_pass(self, forward: Callable[[], Any]) -> Any:
        self._seconds, started = 0.0, self._clock()
        with self:
            result = forward()
        self.shares.append(self._seconds / (self._clock() - started))
        return result


def attention_share(runner: Runner, call: PipelineCall) -> float | None:
    """The share of one uncompiled pass. None if the attention uses neither SDPA nor a diffusers back end."""
    timer = _KernelTimer(runner.clock)
    backends = attention_backends()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(backends.update, dict(backends))
        backends.update({name: functools.partial(timer.time_kernel, kernel) for name, kernel in backends.items()})
        for model in runner.models:
            family = family_of(model)
            for module in find_modules(model, family.self_attention if family else ()):
                stack.enter_context(module.register_forward_pre_hook(functools.partial(timer.count, True)))
                stack.enter_context(module.register_forward_hook(functools.partial(timer.count, False)))
        runner.warm_up(call, around=timer.time_pass)
    return statistics.median(timer.shares) or None
