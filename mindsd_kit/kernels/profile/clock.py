"""Times several runs in turn, on a machine that others may be using too."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 40
_SHORTEST_RACE, _LONGEST_RACE = 0.5, 2.5  # seconds
_AGREEMENT = 0.1  # between a run's two best times, as a share of its own or of half the slowest run's


class Race(NamedTuple):
    seconds: list[float]
    is_steady: bool


def timed(device: torch.device, run: Callable[..., object], *arguments: object) -> float:
    """From an idle device to its last result, so the host's time counts."""
    _wait(device)
    started = perf_counter()
    run(*arguments)
    _wait(device)
    return perf_counter() - started


def race(device: torch.device, *runs: Callable[[], object]) -> Race:
    """Each run's second-best time. They must have run once before, to compile.

    A busy neighbour only ever adds time. So rounds go on until each run has repeated its best, or time is up.
    """
    samples: list[list[float]] = [[] for _ in runs]
    for rounds in range(1, _MOST_ROUNDS + 1):
        for times, run in zip(samples, runs, strict=True):
            times.append(max(timed(device, run), 1e-9))
            times.sort()
        if rounds < _FEWEST_ROUNDS:
            continue
        spent, slowest = sum(map(sum, samples)), max(times[0] for times in samples)
        is_steady = all(second - best <= _AGREEMENT * max(best, slowest / 2) for best, second, *_ in samples)
        if spent >= (_SHORTEST_RACE if is_steady else _LONGEST_RACE):
            break
    return Race([times[1] for times in samples], is_steady)


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
