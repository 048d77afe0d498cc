"""Before a process relies on an accelerator kernel, the kernel must get one small, awkward case right.

A wrong result rules it out for good. An exception may pass, so the kernel is tried again, ever more rarely.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from mindsd_kit.errors import BackendError, MindsdError
from mindsd_kit.upstream import is_fake

Variant = tuple[Hashable, ...]  # what besides device and dtype makes a call run other code; the head size comes first
Key = tuple[str, torch.device, torch.dtype, Variant]
# A kernel's result and the right one, and a limit on their relative difference if the dtype's does not suit.
Comparison = tuple[torch.Tensor, torch.Tensor] | tuple[torch.Tensor, torch.Tensor, float]

# Far above rounding, and far below the effect of a wrong mask, scale or offset.
_LIMITS = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_LONGEST_PAUSE = 4096  # calls
# torch_npu raises an error of its task queue once, in these words, and from then on drops every operator.
_QUEUE_ERRORS = ("The Inner error is reported as above", "process exits for this inner error")

_verdicts: dict[Key, str | None] = {}
_failures: Counter[Key] = Counter()  # exceptions in a row
_pauses: dict[Key, int] = {}  # calls to refuse before the next try
_faults: dict[str, None] = {}  # an ordered set
_stopped: dict[torch.device, str] = {}  # devices that compute nothing any more, and why


class SeededTensors:
    """Seeded CPU tensors that a dtype holds exactly. Torch's global generator is left alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32).to(self.dtype)

    def flags(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape) > 0

    def order(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape).argsort(dim=-1)

    def send(self, *tensors: torch.Tensor | None) -> Any:
        return [None if x is None else x.to(self.device) for x in tensors]


def fault(
    kernel: str, like: torch.Tensor, variant: Variant, case: Callable[[SeededTensors], Sequence[Comparison]]
) -> str | None:
    """What is wrong with the kernel for this device, dtype and variant. None if it can be trusted."""
    if like.device in _stopped:
        raise BackendError(_stopped[like.device])
    key = (kernel, like.device, like.dtype, variant)
    if _pauses.get(key):
        _pauses[key] -= 1
    elif _pauses.pop(key, None) is not None:
        _verdicts.pop(key, None)
    if key not in _verdicts:
        if is_fake(like) or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
            return f"{kernel} cannot be checked while tracing or capturing; make one ordinary call first"
        try:
            with torch.no_grad():
                problem = _mismatch(case(SeededTensors(like.device, like.dtype)), _LIMITS[like.dtype])
        except Exception as error:
            return _pause(key, "failed its first-use check", error)
        _verdicts[key] = problem and _blame(key, f"failed its first-use check: {problem}")
    return _verdicts.get(key)


@contextlib.contextmanager
def watched(kernel: str, like: torch.Tensor, variant: Variant) -> Iterator[list[str]]:
    """Swallows an exception from a kernel that had passed, and records it as its fault, also in the yielded list."""
    key = (kernel, like.device, like.dtype, variant)
    raised: list[str] = []
    try:
        yield raised
    except Exception as error:
        raised.append(_pause(key, "failed", error))
    else:
        _failures.pop(key, None)


def faults() -> list[str]:
    """All that this process has met, those that have passed too."""
    return list(_faults)


def forget() -> None:
    for record in (_verdicts, _failures, _pauses, _faults, _stopped):
        record.clear()


def is_out_of_memory(error: Exception) -> bool:
    """Vendors' libraries raise a plain RuntimeError for it."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error).lower()


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    # Compilers put the cause last, and most others put it first.
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"


def _pause(key: Key, what: str, error: Exception) -> str:
    if isinstance(error, MindsdError) or is_out_of_memory(error):
        raise error  # Neither says anything about this kernel. Ours come from another operator that it calls.
    if any(words in str(error) for words in _QUEUE_ERRORS):
        _stopped[key[1]] = (
            f"{key[1]} computes nothing more in this process, because torch_npu's task queue has failed: "
            f"{describe(error)}. Start again with TASK_QUEUE_ENABLE=1, under which a refused call can fall back"
        )
        raise BackendError(_stopped[key[1]]) from error
    _pauses[key] = min(4 ** _failures[key] - 1, _LONGEST_PAUSE)
    _failures[key] += 1
    _verdicts[key] = message = _blame(key, f"{what}: {describe(error)}")
    return message


def _blame(key: Key, problem: str) -> str:
    kernel, _, dtype, variant = key
    message = f"{kernel} ({dtype}, head size {variant[0]}) {problem}. `mindsd verify` has details"
    _faults[message] = None
    return message


def _mismatch(comparisons: Sequence[Comparison], usual_limit: float) -> str | None:
    for comparison in comparisons:
        result, expected = comparison[0].cpu().double(), comparison[1].double()
        limit = comparison[2] if len(comparison) == 3 else usual_limit
        if result.shape != expected.shape:
            return f"it returned shape {list(result.shape)}, not {list(expected.shape)}"
        difference = torch.where(result == expected, 0, result - expected)  # equal infinities agree
        size = expected.nan_to_num(neginf=0).norm()
        error = float(difference.norm() / size) if difference.any() else 0.0  # The right result may be all zeros.
        if not error <= limit:
            return f"its relative error is {error:.2g}, and the limit {limit:g}"
    return None
