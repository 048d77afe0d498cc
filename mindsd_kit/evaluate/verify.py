"""Runs the precision cases on every back end that this machine has."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mindsd_kit.errors import BackendLimitError
from mindsd_kit.evaluate.cases import CASES, CaseResult, PrecisionCase, in_layout
from mindsd_kit.evaluate.float64 import relative_error
from mindsd_kit.evaluate.planned_cases import PLANNED_CASES
from mindsd_kit.evaluate.tokenwise_cases import TOKENWISE_CASES
from mindsd_kit.kernels import first_use, gpu
from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.attention.kernels import why_it_cannot_run

# Half types: twice the unit roundoff, since kernels round the probabilities as well as the output.
LIMITS = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


@dataclass
class Target:
    backend: str
    device: torch.device | None  # None if none of its cases can run
    why_not: str | None = None


@dataclass
class CheckResult:
    backend: str
    device: str
    operator: str
    dtype: str
    layout: str
    error: float | None = None  # relative, against float64
    vendor_error: float | None = None  # on Ascend, against npu_fusion_attention
    verdict: str = "FAIL"  # or "pass", or "skip" for a case outside the back end's limits
    detail: str = ""


def find_targets(devices: list[torch.device]) -> list[Target]:
    """Each back end, with the first of the devices that it can run on."""
    first = {device.type: device for device in reversed(devices)}
    triton_device = first.get("cuda", first.get("cpu") if gpu.interpreted() else None)
    targets = [Target("reference", device) for device in first.values()]
    for name, device, kind in (
        ("cpu", first.get("cpu"), "CPU"),
        ("triton", triton_device, "CUDA or ROCm"),
        ("npu", first.get("npu"), "Ascend"),
    ):
        # A fault is no reason to leave a back end out: its cases must run, and fail.
        why_not = f"no {kind} device" if device is None else why_it_cannot_run(name, device, "full")
        # An old torch_npu lacks only the sparse operator, so its other cases still run.
        targets.append(Target(name, device if name == "npu" or not why_not else None, why_not))
    return targets


def jobs(targets: list[Target]) -> Iterator[tuple[PrecisionCase, str, torch.device, torch.dtype]]:
    """Operators that take no back end run once for each device, as `auto`."""
    for target, case, dtype in itertools.product(targets, (*CASES, *PLANNED_CASES, *TOKENWISE_CASES), LIMITS):
        backend = "auto" if target.backend == "reference" and "auto" in case.backends else target.backend
        if target.device is not None and backend in case.backends:
            yield case, backend, target.device, dtype


def run_case(case: PrecisionCase, backend: str, device: torch.device, dtype: torch.dtype) -> CheckResult:
    row = CheckResult(backend, str(device), case.operator, str(dtype).removeprefix("torch."), case.layout)
    try:
        with torch.no_grad():
            outcome = case.run(first_use.SeededTensors(device, dtype), case.layout, backend)
            error = relative_error(outcome.result, outcome.expected)
            vendor_error = _against_vendor(outcome, case.layout, device) if device.type == "npu" else 0.0
    except Exception as raised:
        row.detail = first_use.describe(raised)
        if isinstance(raised, BackendLimitError):
            row.verdict = "skip"
        return row
    # Both sides are rounded in the comparison with the vendor.
    limit = 0 if case.operator == "roll" else outcome.limit or LIMITS[dtype]
    row.detail = f"(limit {outcome.limit})" if outcome.limit else ""
    row.verdict = "pass" if error <= limit and vendor_error <= 2 * limit else "FAIL"
    if math.isfinite(error + vendor_error):
        row.error, row.vendor_error = error, vendor_error if device.type == "npu" and outcome.dense_inputs else None
    else:
        row.detail = "the result is not finite"
    return row


def _against_vendor(outcome: CaseResult, layout: str, device: torch.device) -> float:
    if outcome.dense_inputs is None:
        return 0.0
    q, k, v, allowed = outcome.dense_inputs
    attends = allowed.any(dim=3, keepdim=True)  # The vendor leaves other rows undefined.
    drop = (~allowed & attends).contiguous().to(device)
    out = vendor.operator("npu_fusion_attention")(
        *(x.to(device) for x in (q, k, v)), q.shape[1], "BNSD", atten_mask=drop, scale=q.shape[3] ** -0.5
    )[0]
    return relative_error(outcome.result, in_layout(out.cpu().double() * attends, layout))
