"""The cases of `mindsd verify`, on every back end here. On an NPU they also meet the real npu_fusion_attention."""

import pytest
import torch

from mindsd_kit.evaluate import verify
from mindsd_kit.kernels import first_use
from mindsd_kit.loading.devices import pick_device

TARGETS = verify.find_targets([pick_device("auto"), torch.device("cpu")])


def marks(case, backend, device, dtype):
    """The interpreter is slow, so the default run gives it only a few."""
    if backend != "triton":
        return []
    is_sample = case.operator in ("block_sparse_attention", "fused_attention, 8 bits") and dtype == torch.float16
    return [pytest.mark.slow] if is_sample and case.layout == "BNSD" else [pytest.mark.slow, pytest.mark.full]


@pytest.mark.parametrize(
    "job",
    [pytest.param(job, marks=marks(*job)) for job in verify.jobs(TARGETS)],
    ids=lambda job: "-".join(map(str, (*job[0][:2], *job[1:]))),
)
def test_case(job):
    row = verify.run_case(*job)
    if row.verdict == "skip":
        assert row.backend in ("triton", "npu")
        pytest.skip(row.detail)
    assert row.verdict == "pass", row
    assert not first_use.faults()


def test_compared_with_the_real_npu_fusion_attention():
    device = next(target.device for target in TARGETS if target.backend == "npu")
    if device is None:
        pytest.skip("no NPU: tests/kernels/test_npu.py runs these cases against contract models instead")
    assert verify.run_case(verify.CASES[0], "npu", device, torch.float16).vendor_error < 2**-9
