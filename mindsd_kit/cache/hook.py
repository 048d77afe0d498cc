"""Catches the next call of a scheduler's `step`."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

Arguments = dict[str, Any]  # of a scheduler's `step` by name, the model's output first


class StepHook:
    """It is set for one call at a time, so that nothing of ours is on the scheduler when a callback runs."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._method = scheduler, type(scheduler).step
        self._signature = inspect.signature(self._method)
        self._displaced: dict[str, Any] | None = None

    @staticmethod
    def fits(scheduler: object) -> bool:
        method = getattr(type(scheduler), "step", None)
        return method is not None and "sample" in inspect.signature(method).parameters

    def set(self, handler: Callable[[Arguments], Any]) -> None:
        @functools.wraps(self._method)
        def step(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if owner is not self._scheduler or self._displaced is None:  # a copy, or a reference that outlived its step
                return self._method(owner, *args, **kwargs)
            self.remove()
            return handler(dict(list(self._signature.bind(owner, *args, **kwargs).arguments.items())[1:]))

        if self._displaced is None:
            self._displaced = {name: value for name, value in vars(self._scheduler).items() if name == "step"}
            self._scheduler.step = types.MethodType(step, self._scheduler)

    def remove(self) -> None:
        if self._displaced is not None:
            vars(self._scheduler).pop("step", None)
            vars(self._scheduler).update(self._displaced)
            self._displaced = None

    def step(self, arguments: Arguments) -> Any:
        """The scheduler's own."""
        bound = self._signature.bind_partial(None)
        bound.arguments.update(arguments)
        return self._scheduler.step(*bound.args[1:], **bound.kwargs)
