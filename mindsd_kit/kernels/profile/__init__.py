"""The device's profile: timings that are taken once for each class of call, and kept in a file.

An accelerator is timed when a class is first met. A CPU is timed only by `mindsd calibrate`.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import torch

from mindsd_kit.kernels.ordering import without_autocast
from mindsd_kit.kernels.profile.records import CallClass, Timing
from mindsd_kit.kernels.profile.store import FOLDER_VARIABLE, ProfileFile
from mindsd_kit.upstream import is_fake

logger = logging.getLogger("mindsd_kit")

Kind = TypeVar("Kind", bound=Timing)
Taken = dict[tuple[Path, str, int, int], Timing]  # by file, key, tokens and heads
_NEAR = 0.75  # An accelerator's timing also serves the next longer class, so a size that is estimated will do.

_unstored: Taken = {}  # noisy, or the file could not be written; they serve this process
_calibration: ContextVar[Taken | None] = ContextVar("calibration", default=None)
_one_at_a_time = threading.RLock()


def timing(call: CallClass, subject: str, kind: type[Kind], measure: Callable[[], Kind]) -> Kind | None:
    """The timing of `subject` for this class, which is taken now if need be. None if it cannot be taken here."""
    file, renewed = ProfileFile(call.device), _calibration.get()
    padding = "padded" if call.is_padded else "unpadded"
    key = f"{subject}; {call.dtype}, heads of {call.head_size}, {padding}; against {call.dense.name}"
    place = file.path, key, call.tokens, call.heads

    def known() -> Kind | None:
        found = renewed.get(place) if renewed is not None else _unstored.get(place) or _nearest(file, key, call)
        return found if isinstance(found, kind) else None

    if (found := known()) or not can_measure(call.device):
        return found
    with _one_at_a_time, file.locked():
        if found := known():  # Another process or thread has just taken it.
            return found
        print(f"mindsd-kit: timing {subject} at {call.tokens:,} tokens and {call.heads} heads", file=sys.stderr)
        with torch.no_grad(), without_autocast(call.device):
            _unstored[place] = found = measure()
        if renewed is not None:
            renewed[place] = found
        if found.is_steady and _store(file, key, found):
            del _unstored[place]
    return found


@contextlib.contextmanager
def calibrating() -> Iterator[None]:
    """Inside, each class that is met is timed anew, once, and on a CPU too."""
    token = _calibration.set({})
    try:
        yield
    finally:
        _calibration.reset(token)


def can_measure(device: torch.device) -> bool:
    if device.type in ("cpu", "meta"):
        return device.type == "cpu" and _calibration.get() is not None
    is_capturing = getattr(torch.get_device_module(device), "is_current_stream_capturing", lambda: False)
    return not is_capturing() and not is_fake(torch.empty(0, device=device))


def has_timings(device: torch.device) -> bool:
    file = ProfileFile(device)
    return bool(file.read().timings) or any(place[0] == file.path for place in _unstored)


def is_all_stored(device: torch.device) -> bool:
    path = ProfileFile(device).path
    return all(place[0] != path for place in _unstored)


def _nearest(file: ProfileFile, key: str, call: CallClass) -> Timing | None:
    """Only a smaller call's timing can stand in, since planning weighs more there. A CPU takes the largest of any."""
    fitting = [
        each
        for each in file.read().timings.get(key, ())
        if each.tokens <= call.tokens and each.heads <= call.heads
        if call.device.type == "cpu" or (each.heads == call.heads and each.tokens >= _NEAR * call.tokens)
    ]
    return max(fitting, key=lambda each: (each.tokens, each.heads), default=None)


def _store(file: ProfileFile, key: str, found: Timing) -> bool:
    try:
        file.add(key, found)
    except OSError as error:
        logger.warning(
            "mindsd-kit cannot write %s (%s), so the next process will measure again. Set %s to a writable folder",
            *(file.path, error.strerror, FOLDER_VARIABLE),
        )
        return False
    return True
