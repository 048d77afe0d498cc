"""Running a command under torchrun."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.parallel import checks as parallel_checks
from mindsd_kit.parallel import groups

_PATIENCE = timedelta(days=20)  # One rank may finish long before another. torchrun notices those that die.

T = TypeVar("T")


def is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"


def writes_for_group(config: Config) -> bool:
    """Of the processes that share a generation, the first writes its file."""
    return int(os.environ.get("RANK", "0")) % parallel_checks.ranks_per_job(config) == 0


def check_all_share_one(config: Config) -> None:
    """Outside a batch, there is no other work for a process."""
    if (processes := groups.world_size()) != (needed := parallel_checks.ranks_per_job(config)):
        raise ArgumentError(
            f"there are {processes} processes, and one request with ulysses: {config.ulysses}, which takes {needed}; "
            f"add --ulysses {processes * config.ulysses // needed} to use them all, or --prompts to share rows"
        )


def own_device(device: torch.device) -> torch.device:
    """This rank's device of that type, made the current one."""
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1 and device.type != "cpu":
        index = int(os.environ["LOCAL_RANK"])
        if device.index is not None or index >= torch.accelerator.device_count():
            raise ArgumentError(
                f"under torchrun each rank needs its own device; pass --device {device.type}, with one process for each"
            )
        device = torch.device(device.type, index)
        torch.accelerator.set_device_index(index)
    return device


@contextlib.contextmanager
def shut_down_after() -> Iterator[None]:
    """On exit, any process group is shut down."""
    yield
    # Not after an error: the other ranks would still be waiting in a collective, and so would this one.
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def of_job(config: Config, value: T) -> list[T]:
    """Each rank's value, among those that share this rank's generations."""
    peers = groups.peers_of(config)
    return groups.RankGroups(peers.sequence, peers.guidance).gather_objects(value)


class Team:
    """All processes, in groups of neighbours that share each generation. It may be a team of one."""

    def __init__(self, config: Config) -> None:
        self.size, self.rank, degree = groups.world_size(), 0, parallel_checks.ranks_per_job(config)
        self._peers = None
        if self.size > 1:
            groups.start_processes()
            self.rank = dist.get_rank()
            self._everyone = dist.new_group(backend="gloo", timeout=_PATIENCE)
            self._peers = groups.peers_of(config)
        self.group, self.groups = self.rank // degree, self.size // degree
        self.writes = writes_for_group(config)

    def on_first(self, action: Callable[[], T]) -> T:
        """Run on the first rank. Every rank gets the result, or the error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except MindsdError as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, 0, self._everyone)
        if outcome[1] is not None:
            raise ArgumentError(outcome[1])
        return outcome[0]

    def wait_for_all(self) -> None:
        if self.size > 1:
            dist.barrier(self._everyone)

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        """An error on one rank is raised on its whole group."""
        return contextlib.nullcontext() if self._peers is None else self._peers.failing_together()
