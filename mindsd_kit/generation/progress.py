"""Tells a caller of each finished step, through the progress bar that every diffusers pipeline advances."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from mindsd_kit.attributes import overridden
from mindsd_kit.generation import upstream

OnStep = Callable[[int, int], object]  # is given the steps that are done, and the steps in all


class _Cancelled(BaseException):
    """Carries the caller's exception past every handler of the pipeline's own errors."""


class _ReportingBar:
    def __init__(self, on_step: OnStep, make_bar: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._bar, self._on_step, self._done = make_bar(*args, **kwargs), on_step, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def __iter__(self) -> Iterator[Any]:
        for item in self._bar:
            yield item
            self._advance(1)

    def update(self, n: int = 1) -> None:
        self._bar.update(n)
        self._advance(n)

    def _advance(self, steps: int) -> None:
        self._done += steps
        try:
            self._on_step(self._done, self._bar.total or self._done)
        except Exception as error:
            raise _Cancelled(error) from None


@contextlib.contextmanager
def steps_reported(pipeline: Any, on_step: OnStep | None) -> Iterator[None]:
    """Whatever `on_step` raises ends the pipeline's call, and comes out of this block unchanged."""
    try:
        with contextlib.ExitStack() as stack:
            for owner in upstream.progress_bar_owners(pipeline):
                if on_step is not None:
                    make_bar = functools.partial(_ReportingBar, on_step, owner.progress_bar)
                    stack.enter_context(overridden(owner, "progress_bar", make_bar))
            yield
    except _Cancelled as cancelled:
        raise cancelled.args[0] from None
