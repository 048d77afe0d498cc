"""Interleaved timing, and the record of one benchmark case."""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from mindsd_kit.kernels.profile.clock import timed

OURS = "mindsd-kit"
_SECONDS_PER_REPEAT = 0.4  # Quick cases are noisy, so they get further rounds.


@dataclass(frozen=True)
class BenchSetup:
    device: torch.device
    dtype: torch.dtype
    tokens: int | None  # None: what suits the device
    repeats: int


@dataclass
class ContenderTimes:
    """One contender in one case."""

    name: str
    error: float | None = None  # relative, against the case's reference
    seconds: float | None = None  # median; None if it was not timed
    speed_up: float | None = None  # over the fastest baseline
    is_baseline: bool = False
    peak_bytes: int | None = None
    note: str = ""

    def within(self, limit: float) -> bool:
        """Whether the error is acceptable. If not, the note says so."""
        if self.error is not None and self.error <= limit:
            return True
        self.note = f"WRONG: the limit is {limit:.1e}"
        return False


@dataclass
class Case:
    title: str
    entries: list[ContenderTimes] = field(default_factory=list)
    passed: bool = True  # whether our result was right


def time_interleaved(case: Case, runs: Mapping[str, Callable[[], object]], setup: BenchSetup) -> None:
    """Time the named entries in turn, again and again, so that a busy spell slows all of them alike."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + setup.repeats * _SECONDS_PER_REPEAT
    rounds = 0
    while rounds < setup.repeats or time.perf_counter() < deadline:
        rounds += 1
        for name in list(runs)[:: 1 if rounds % 2 else -1]:  # Whoever runs second finds warmer caches.
            samples[name].append(timed(setup.device, runs[name]))
    medians = {name: statistics.median(times) for name, times in samples.items()}
    baselines = [medians[entry.name] for entry in case.entries if entry.is_baseline and entry.name in medians]
    for entry in case.entries:
        entry.seconds = medians.get(entry.name)
        entry.speed_up = min(baselines) / entry.seconds if baselines and entry.seconds else None


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    logger = logging.getLogger("mindsd_kit")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
