"""Interleaved timing, and the record of one benchmark case."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

OURS = "mindsd-kit"


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    tokens: int
    repeats: int


@dataclass
class Entry:
    """One contender in one case."""

    name: str
    error: float | None = None  # relative, against the case's reference
    seconds: float | None = None  # median; None if it was not timed
    speed_up: float | None = None  # over the case's first entry
    note: str = ""


@dataclass
class Case:
    title: str
    entries: list[Entry] = field(default_factory=list)
    passed: bool = True  # whether our result was right


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    return float((result.cpu().double() - reference).norm() / reference.norm())


def time_interleaved(case: Case, runs: Mapping[str, Callable[[], object]], setup: Setup) -> None:
    """Time the named entries in turn, again and again, so that a busy spell slows all of them alike."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(setup.repeats):
        for name, run in runs.items():
            _wait(setup.device)
            started = time.perf_counter()
            run()
            _wait(setup.device)
            samples[name].append(time.perf_counter() - started)
    baseline = statistics.median(samples[case.entries[0].name])
    for entry in case.entries:
        if entry.name in samples:
            entry.seconds = statistics.median(samples[entry.name])
            entry.speed_up = baseline / entry.seconds


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
