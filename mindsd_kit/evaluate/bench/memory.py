"""Peak memory of one call."""

import ctypes
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


def peak_bytes(run: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that `run` holds beyond what was in use before. None where the system cannot tell."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        if not hasattr(module, "reset_peak_memory_stats"):
            return None
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        run()
        return module.max_memory_allocated(device) - before
    # Resident memory, because torch's counters do not see what native code allocates.
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (OSError, AttributeError, TypeError):
        return None
    before = _resident_peak()
    run()
    return _resident_peak() - before


def memory_note(run: Callable[[], torch.Tensor], qkv: Sequence[torch.Tensor]) -> str:
    """An attention call's working memory, beside the size of its inputs."""
    run()  # The first call also loads code.
    peak = peak_bytes(run, qkv[0].device)
    if peak is None:
        return ""
    return f"working memory {max(peak - qkv[0].nbytes, 0) / sum(x.nbytes for x in qkv):.0%} of Q, K and V"


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
