"""A faulty accelerator kernel costs speed, never a wrong result. The CPU back end stands in for one."""

import types
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mindsd_kit import SparseAttention, layers
from mindsd_kit.errors import BackendError
from mindsd_kit.kernels import first_use
from mindsd_kit.kernels.attention import cpu
from mindsd_kit.kernels.attention.case import ragged_plans
from mindsd_kit.kernels.attention.kernels import ATTENTION
from tests.support import oracle


@pytest.fixture
def kernel(monkeypatch):
    """A checked back end, whose `spoil` runs after each of its calls."""
    backend = types.SimpleNamespace(lengths=[], spoil=lambda out, lse: None)

    def attend(q, k, v, plan, scale, out, lse):
        backend.lengths.append(q.shape[2])
        cpu.attend(q, k, v, plan, scale, out, lse)
        backend.spoil(out, lse)

    backend.record = replace(cpu.KERNELS[0], name="the test kernel", run=attend, case=ragged_plans)
    monkeypatch.setattr(ATTENTION, "kernels", [backend.record])
    return backend


def test_runs_once_for_each_dtype_and_head_size_and_leaves_the_generator_alone(kernel):
    inputs = [oracle.random_qkv(), oracle.random_qkv(size=24), oracle.random_qkv(dtype=torch.float16)]
    state = torch.get_rng_state()
    for qkv in inputs * 2:
        layers.sparse_attention(*qkv, grid=(10, 20), backend="cpu")
    assert kernel.lengths == [150, 150, 200] * 3 + [200] * 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out, lse: out[-1, -1, -1].zero_(),
        lambda out, lse: out[0, 0, 0].fill_(torch.nan),
        lambda out, lse: lse.mul_(1.44),
        lambda out, lse: 1 / 0,
        lambda out, lse: out.shape[2] == 150 or 1 / 0,  # passes the check, then fails
    ],
)
@pytest.mark.parametrize("entry", ["operator", "SparseAttention"])
def test_auto_warns_once_and_is_right_and_a_named_back_end_raises(kernel, spoil, entry, caplog):
    kernel.spoil = spoil
    q, k, v = oracle.random_qkv()
    attention = SparseAttention({"sparsity": 0, "min_tokens": 0})
    for _ in range(2):
        if entry == "operator":
            out = layers.sparse_attention(q, k, v, grid=(10, 20), sparsity=0)
        else:
            out = attention(q, k, v, grid=(10, 20), layer=0)
        oracle.assert_matches(out, oracle.attention(q, k, v)[0])
    assert ["the test kernel" in message for message in caplog.messages] == [True]
    with pytest.raises(RuntimeError, match="the test kernel"):
        layers.sparse_attention(q, k, v, grid=(10, 20), backend="cpu")


def fail_with(error, times=1):
    """Lets the first-use case pass."""
    errors = [error] * times

    def spoil(out, lse):
        if out.shape[2] == 200 and errors:
            raise errors.pop()

    return spoil


def attend(backend="auto"):
    q, k, v = oracle.random_qkv()
    out = layers.block_sparse_attention(q, k, v, torch.ones(1, 1, 2, 2, dtype=torch.bool), backend=backend)
    oracle.assert_matches(out, oracle.attention(q, k, v)[0])


def test_a_passing_error_costs_one_call(kernel):
    kernel.spoil = fail_with(RuntimeError("the stream is busy"))
    attend()
    attend("cpu")
    assert kernel.lengths.count(200) == 2


@pytest.mark.parametrize("error", [RuntimeError("NPU out of memory. Tried to allocate"), torch.OutOfMemoryError()])
def test_running_out_of_memory_is_the_callers_to_handle_and_no_fault(kernel, error):
    kernel.spoil = fail_with(error, times=5)
    for _ in range(5):
        with pytest.raises(type(error)) as caught:
            attend()
        assert caught.value is error
    attend("cpu")
    assert not first_use.faults()


@pytest.mark.parametrize("in_the_check", [False, True])
def test_an_error_of_ascends_task_queue_ends_all_work_on_the_device(kernel, in_the_check):
    """torch_npu drops every later operator, so whatever ran in the kernel's place would return garbage."""
    error = RuntimeError("The Inner error is reported as above. The process exits for this inner error")
    kernel.spoil = mock.Mock(side_effect=[error]) if in_the_check else fail_with(error)
    for _ in range(3):
        with pytest.raises(BackendError, match="TASK_QUEUE_ENABLE=1"):
            attend()


def test_a_kernel_that_keeps_raising_is_tried_ever_more_rarely_until_it_works(kernel):
    kernel.spoil, tries = fail_with(RuntimeError("busy"), times=3), []
    for call in range(24):
        kernel.lengths.clear()
        attend()
        tries += [call] * (200 in kernel.lengths)
    assert tries == [0, 1, 5, 21, 22, 23]


def test_a_wrong_result_is_never_forgiven(kernel):
    kernel.spoil = lambda out, lse: out.zero_()
    for _ in range(5):
        attend()
    assert kernel.lengths == [150, 150]


@pytest.mark.parametrize(
    ("flaw", "warnings"), [({"refusal": lambda *_: "it wants another card"}, 0), ({"run": lambda *_: 1 / 0}, 1)]
)
def test_the_next_kernel_of_the_back_end_steps_in(kernel, flaw, warnings, caplog):
    ATTENTION.kernels.insert(0, replace(kernel.record, name="the faster kernel", **flaw))
    attend("cpu")
    assert (200 in kernel.lengths, len(caplog.messages)) == (True, warnings)
