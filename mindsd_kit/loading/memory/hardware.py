"""How much memory the device and the host have to give."""

import math
import re
from typing import NamedTuple

import psutil
import torch

from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief
from mindsd_kit.free_memory import free_bytes, free_on_host

GB = 10**9
_MOST = 10**15
_AMOUNT = re.compile(r"\s*(\d{1,15}(?:\.\d{0,15})?)\s*([kmgt](?:i?b)?|b)\s*", re.IGNORECASE)


class Hardware(NamedTuple):
    device: torch.device
    memory: int  # of the device
    host_memory: int  # On a CPU, this is the same memory.
    is_stated: bool = False  # The user gave the limit, so going past it is no option.

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"


def parse_bytes(value: object, name: str) -> int:
    """From text such as `24GB` or `1.5 GiB`, or a number of bytes."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ArgumentTypeError(f"{name} {brief(value)} must be text such as '24GB', or a number of bytes")
    amount = value
    if isinstance(amount, str):
        if not (found := _AMOUNT.fullmatch(amount)):
            raise ArgumentError(f"{name} {brief(value)} is not an amount of memory; write it as 24GB or 22.5GiB")
        unit = found[2].lower()
        amount = float(found[1]) * (1024 if "i" in unit else 1000) ** "bkmgt".index(unit[0])
    if not 1000 <= amount <= _MOST:
        raise ArgumentError(f"{name} {brief(value)} must be from 1 kB to 1000 TB; write it with its unit, as 24GB")
    return int(amount)


def format_bytes(amount: int) -> str:
    """Rounded up, so that what is shown is enough."""
    unit, size = ("GB", GB) if amount >= GB // 10 else ("MB", 10**6)
    return f"{math.ceil(10 * amount / size) / 10:.1f} {unit}"


def can_plan_for(device: torch.device, limit: int | None = None) -> bool:
    """Apple's GPUs, for one, neither tell their free memory nor have a second stream to copy on."""
    module = torch.get_device_module(device)
    can_plan = device.type == "cpu" or (hasattr(module, "mem_get_info") and hasattr(module, "Stream"))
    if limit is not None and not can_plan:
        raise ArgumentError(f"memory {format_bytes(limit)}: weights cannot be streamed to {device}; leave it out")
    return can_plan


def measure(device: torch.device, limit: int | None = None, held: int = 0) -> Hardware:
    """What is free now, with the `held` bytes that the pipeline has on the device already, up to the `limit`."""
    host = host_memory()
    free = host if device.type == "cpu" else int(free_bytes(device)) + held
    memory = min(free, limit or free)
    return Hardware(device, memory, memory if device.type == "cpu" else host, is_stated=memory == limit)


def host_memory() -> int:
    """What this process may grow to: what is free, and what it holds."""
    own = psutil.Process().memory_info()
    return free_on_host() + own.rss - getattr(own, "shared", 0)
