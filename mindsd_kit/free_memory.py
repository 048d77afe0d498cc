"""How much memory a device or the host has free."""

import contextlib
import math
import os
from pathlib import Path

import psutil
import torch

# By version: the folder under the mount, the file of the limit, and the counts of memory that cannot be reclaimed.
_CGROUP_2 = "", "memory.max", ("anon", "shmem")
_CGROUP_1 = "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")


def free_bytes(device: torch.device) -> float:
    """With what torch's allocator holds unused. A device that does not tell, such as Apple's, shares the host's."""
    if device.type == "meta":
        return math.inf
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return free_on_host()
    index = module.current_device() if device.index is None else device.index
    return module.mem_get_info(index)[0] + module.memory_reserved(index) - module.memory_allocated(index)


def free_on_host() -> int:
    """This process's share of it, among the ranks on this host."""
    free = min([psutil.virtual_memory().available, *container_room()])
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def container_room(groups: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """What is left under the limit of this process's cgroup, and under those of the cgroups around it."""
    rooms = []
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, limit_file, counted = _CGROUP_1 if controllers else _CGROUP_2
        own = Path(group.lstrip("/"))
        for folder in (mount / top / each for each in (own, *own.parents)):
            # A container sees only some of these folders, and "max" stands for no limit.
            with contextlib.suppress(OSError, ValueError):
                limit, stat = int((folder / limit_file).read_text()), folder / "memory.stat"
                counts = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
                rooms.append(limit - sum(int(counts.get(name, 0)) for name in counted))
    return rooms
