"""The table of benchmarks."""

import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mindsd_kit.backends import native
from mindsd_kit.measure import operators, sparse_kernel
from mindsd_kit.measure.timing import Case, Setup
from mindsd_kit.runtime.report import versions

SUITES: dict[str, Callable[[Setup], Iterator[Case]]] = {
    "sparse": sparse_kernel.speed,
    "precision": sparse_kernel.precision,
    "relpos": operators.rel_pos,
    "roll": operators.roll,
    "fused": operators.fused,
}


def environment(setup: Setup) -> dict[str, Any]:
    return {
        "device": str(setup.device),
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "instruction_set": None if native.why_missing() else native.instruction_set(),
        **versions(),
    }
