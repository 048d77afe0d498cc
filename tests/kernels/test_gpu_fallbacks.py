"""On a GPU, a call whose Triton kernel fails goes to SDPA. Plain torch would take thousands of launches."""

import pkgutil
from unittest import mock

import pytest
import torch

from mindsd_kit import MindsdError, SparseAttention, layers
from mindsd_kit.kernels import dispatch, first_use, gpu, planning
from tests.support.offline import without_gpu
from tests.support.profiles import assumed_timings

if why_not := gpu.why_missing():
    pytest.skip(why_not, allow_module_level=True)

GRID, TEXT = (21, 30, 52), 256
PLANNING = [f"planning.{module.name}.triton.{module.name}" for module in pkgutil.iter_modules(planning.__path__)]
ATTENTION = "attention.triton.launch.attend"


def call_with_failing(kernel, attend, **arguments):
    """The launches of a padded call at 480p."""
    q = torch.empty(1, 32_760 + TEXT, 12, 128, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    real = torch.empty(1, q.shape[2], dtype=torch.bool, device="meta")
    with (
        mock.patch.dict(dispatch._BACKEND_OF_DEVICE, meta="triton"),
        mock.patch(f"mindsd_kit.kernels.{kernel}", side_effect=RuntimeError("PassManager::run failed")),
        mock.patch("mindsd_kit.kernels.attention.reference.reorder", side_effect=AssertionError("plain torch ran")),
        assumed_timings(),
        without_gpu("sm_89") as record,
    ):
        attend(q, q, q, grid=GRID, text_len=TEXT, text_position="last", key_mask=real, **arguments)
    return record.launches


@pytest.mark.parametrize("kernel", [*PLANNING, ATTENTION])
def test_a_sparse_call_goes_dense_and_blames_only_that_kernel(kernel, caplog):
    attention = SparseAttention()
    attention.set_step(20, 50)
    assert len(call_with_failing(kernel, attention, layer=5)) < 500
    report = attention.report()
    assert (report.sparse_calls, ["PassManager" in reason for reason in report.dense_calls]) == (0, [True])
    assert len(first_use.faults()) == len(caplog.messages) - ("no sparse attention" in caplog.text) == 1


@pytest.mark.parametrize("kernel", ["planning.group.triton.group", ATTENTION])
def test_the_operator_goes_dense_too_and_a_named_back_end_raises(kernel, caplog):
    assert len(call_with_failing(kernel, layers.sparse_attention, method="adaptive")) < 500
    assert "PassManager" in caplog.text
    with pytest.raises(MindsdError, match="PassManager"):
        call_with_failing(kernel, layers.sparse_attention, method="adaptive", backend="triton")


@pytest.mark.parametrize("precision", ["full", "auto"])
def test_a_dense_call_that_we_took_over_goes_back_to_sdpa(precision, caplog):
    assert len(call_with_failing(ATTENTION, SparseAttention(method="dense", precision=precision), layer=5)) < 50
    assert "PassManager" in caplog.text


def test_strict_raises():
    with pytest.raises(MindsdError, match=r"PassManager.*strict: false"):
        call_with_failing("planning.group.triton.group", SparseAttention(strict=True), layer=5)
