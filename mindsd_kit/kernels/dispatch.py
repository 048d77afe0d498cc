"""Which kernel runs a call: every operator has an ordered list of them, and a reference in plain torch."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from mindsd_kit.config.schema import BACKEND_NAMES
from mindsd_kit.errors import BackendError, BackendLimitError, brief, suggest
from mindsd_kit.kernels import first_use

logger = logging.getLogger("mindsd_kit")

Result = TypeVar("Result")
REFERENCE = "reference"
_BACKEND_OF_DEVICE = {"cpu": "cpu", "cuda": "triton", "npu": "npu"}


@dataclass(frozen=True)
class Kernel(Generic[Result]):
    """One way to run an operator.

    Attributes:
        name: what messages call it.
        backend: the value of `backend` that selects it.
        run: takes the operator's arguments, the first of which is a tensor.
        refusal: for the same arguments, why it cannot take them, or None.
        case: `(run, sampler, *variant)` → what it returns on a small, awkward case, beside what it should. A kernel
            that has one must pass it before its first use, and another kernel steps in if it raises.
        traits: what callers must know to use it well. Its form is the operator's.
    """

    name: str
    backend: str
    run: Callable[..., Result]
    refusal: Callable[..., str | None] = lambda *_: None
    case: Callable[..., Sequence[first_use.Comparison]] | None = None
    traits: Callable[..., Any] | None = None


class Choice(NamedTuple):
    kernel: Kernel[Any]
    fallback: str | None = None  # why `auto` had to settle for the reference


@functools.lru_cache(maxsize=64)
def announce_fallback(reason: str) -> None:
    """Warn once for each reason."""
    logger.warning("mindsd-kit takes a slower path, because %s", reason)


class Route(NamedTuple):
    """Calls operators with the same `backend` and `on_fallback`."""

    backend: str = "auto"
    on_fallback: Callable[[str], None] = announce_fallback

    def __call__(self, operator: "Operator[Result]", *arguments: Any) -> Result:
        return operator(*arguments, backend=self.backend, on_fallback=self.on_fallback)


def preferred_backend(requested: str, device: torch.device | None) -> str:
    """What would run if nothing stood in its way."""
    if requested not in BACKEND_NAMES:
        raise BackendError(f"backend={brief(requested)} is unknown; {suggest(requested, BACKEND_NAMES)}")
    return _BACKEND_OF_DEVICE.get(device.type if device else "cpu", REFERENCE) if requested == "auto" else requested


class KernelFault(BackendError):
    """The device's kernels have failed on a call. Under `backend: auto` the caller catches this, and runs dense."""

    def __init__(self, message: str, fallback: str = "") -> None:
        super().__init__(message)
        self.fallback = fallback or message  # the reason that `auto` gives


def refuse_reference(reason: str) -> None:
    """The `on_fallback` of a sparse call on an accelerator, where plain torch is far slower than dense attention."""
    raise KernelFault(reason)


class Operator(Generic[Result]):
    """`backend` filters the kernels. If all of those refuse, `auto` takes the reference, and a named back end raises.

    A back end that has no kernel for this operator uses the reference.

    Args:
        reference: runs any call on any device.
        kernels: the fastest first.
        variant: from a call's arguments, what needs a first-use check of its own.
    """

    def __init__(
        self,
        reference: Kernel[Result],
        kernels: Sequence[Kernel[Result]],
        variant: Callable[..., first_use.Variant] = lambda x, *_: (x.shape[-1],),
    ) -> None:
        self.reference, self.kernels, self.variant = reference, list(kernels), variant

    def kernels_of(self, backend: str) -> list[Kernel[Result]]:
        return [kernel for kernel in self.kernels if kernel.backend == backend]

    def choose(self, *arguments: Any, backend: str = "auto") -> Choice:
        """The kernel that a call would try first. Arguments that no refusal reads may be left off the end."""
        return next(self._choices(backend, arguments, []))

    def __call__(
        self, *arguments: Any, backend: str = "auto", on_fallback: Callable[[str], None] = announce_fallback
    ) -> Result:
        reasons: list[str] = []
        choices = self._choices(backend, arguments, reasons)
        while True:
            kernel, fallback = next(choices)
            if fallback:
                on_fallback(fallback)
            if kernel.case is None:
                return kernel.run(*arguments)
            with first_use.watched(kernel.name, arguments[0], self.variant(*arguments)) as raised:
                return kernel.run(*arguments)
            reasons += raised

    def _choices(self, requested: str, arguments: tuple[Any, ...], reasons: list[str]) -> Iterator[Choice]:
        """The kernels that take the call. `reasons` collects why each did not run it."""
        backend = preferred_backend(requested, arguments[0].device)
        for kernel in self.kernels_of(backend):
            if reason := kernel.refusal(*arguments) or self._fault(kernel, arguments):
                reasons.append(reason)
                continue
            if reasons and reasons[-1] in first_use.faults():  # A mere limit of a faster kernel is not worth a word.
                announce_fallback(reasons[-1])
            yield Choice(kernel)
        fallback = f"the {backend} back end cannot run: {reasons[-1]}" if reasons else None
        if fallback and requested != "auto":
            message = f"backend={backend!r} cannot run this call: {reasons[-1]}. backend='auto' falls back"
            raise KernelFault(message, fallback) if reasons[-1] in first_use.faults() else BackendLimitError(message)
        yield Choice(self.reference, fallback)

    def _fault(self, kernel: Kernel[Result], arguments: tuple[Any, ...]) -> str | None:
        if (case := kernel.case) is None or arguments[0].is_meta:  # Meta tensors only count what would run.
            return None
        variant = self.variant(*arguments)
        return first_use.fault(kernel.name, arguments[0], variant, lambda draw: case(kernel.run, draw, *variant))
