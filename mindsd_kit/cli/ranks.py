"""Running a command under torchrun."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from mindsd_kit.errors import ArgumentError


def is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"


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
