"""The facts about a machine that a measurement or a bug report needs."""

import platform
from collections.abc import Sequence
from typing import Any

import torch

from mindsd_kit.kernels import native
from mindsd_kit.sparse.report import versions


def environment(devices: Sequence[torch.device]) -> dict[str, Any]:
    return {
        **versions(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "devices": ", ".join(map(_describe, devices)),
        "threads": torch.get_num_threads(),
        "instruction_set": None if native.why_missing() else native.instruction_set(),
    }


def _describe(device: torch.device) -> str:
    name = getattr(getattr(torch, device.type), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)
