"""Launches, memory and compilations of the Triton path at real sizes, on meta tensors: reading one would raise."""

import pytest
import torch

from mindsd_kit import MindsdError, SparseAttention, layers
from mindsd_kit.kernels import first_use, gpu
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.attention.kernels import traits_for
from mindsd_kit.kernels.attention.triton import GLUON_VARIABLE
from mindsd_kit.kernels.dense.execute import choose_takeover, padded_dense_attention
from mindsd_kit.kernels.dispatch import Operator
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse.methods.table import plan_blocks
from tests.support.offline import without_gpu
from tests.support.plans import meta_problem
from tests.support.profiles import assumed_timings

if why_not := gpu.why_missing():
    pytest.skip(why_not, allow_module_level=True)

MOST_LAUNCHES = {"full": 6, "8bit": 16}


@pytest.fixture(params=["portable", "hopper"])
def kernel(request, monkeypatch):
    monkeypatch.setenv(GLUON_VARIABLE, str(int(request.param == "hopper")))
    return request.param


@pytest.mark.parametrize("precision", MOST_LAUNCHES)
@pytest.mark.parametrize(("batch", "heads", "tokens"), [(1, 12, 32_760), (2, 40, 75_600), (1, 24, 118_800)])
def test_launches_and_memory_of_a_sparse_call(kernel, precision, batch, heads, tokens):
    blocks = traits_for("triton", torch.device("meta"), torch.bfloat16, tokens, precision).fine_blocks
    q, plan = meta_problem(batch, heads, tokens, k_block=blocks[1], precision=precision)
    with without_gpu() as record:
        execute(q, q, q, plan, 0.1, "triton")
    assert record.launches[-1] == f"{kernel}_attention"
    assert len(record.launches) <= MOST_LAUNCHES[precision]
    assert record.peak_bytes <= 1.15 * 3 * q.nbytes


@pytest.mark.parametrize(
    ("architecture", "tokens", "precision", "runs"),
    [
        ("sm_90", 16_384, "8bit", 1),
        ("sm_90", 118_800, "8bit", 8),
        ("sm_90", 118_800, "full", 1),
        ("sm_80", 118_800, "8bit", 1),
    ],
)
def test_only_long_fp8_sums_are_shared_among_launches(architecture, tokens, precision, runs):
    q, _ = meta_problem(tokens=tokens)
    with without_gpu(architecture) as record:
        padded_dense_attention(q, q, q, 0.1, None, backend="triton", precision=precision)
    assert record.launches.count("portable_attention") == runs


@pytest.mark.parametrize("precision", MOST_LAUNCHES)
def test_launches_and_memory_of_a_padded_dense_call(kernel, precision):
    q, _ = meta_problem(2, 24, 118_800)
    real = torch.empty(2, 118_800, dtype=torch.bool, device="meta")
    with without_gpu() as record:
        padded_dense_attention(q, q, q, 0.1, real, backend="triton", precision=precision)
    assert record.launches[-1] == f"{kernel}_attention"
    assert len(record.launches) <= MOST_LAUNCHES[precision]
    assert record.peak_bytes <= 1.02 * 3 * q.nbytes


@pytest.mark.parametrize(
    ("tokens", "padded", "precision", "timings", "expected"),
    [
        (32_760, False, "full", {"whole": 0.7}, None),
        (32_760, True, "full", {"whole": 0.7}, "full"),
        (32_760, True, "full", {"whole": 0.98}, None),
        (32_760, True, "auto", {"whole": 4}, None),  # as on a GPU that our tiles do not suit
        (32_760, True, "auto", {"whole": 0.7, "in_8_bits": 0.95}, "full"),
        (32_760, False, "auto", {"whole": 1.3, "in_8_bits": 0.6}, "8bit"),
        (32_760, False, "8bit", {"whole": 4}, "8bit"),
        (256, True, "auto", {"whole": 0.7}, None),
        (256, False, "8bit", {}, "8bit"),
    ],
)
def test_which_dense_calls_leave_sdpa(monkeypatch, tokens, padded, precision, timings, expected):
    monkeypatch.setattr("mindsd_kit.kernels.dispatch._BACKEND_OF_DEVICE", {"meta": "triton"})
    q, _ = meta_problem(1, 24, tokens)
    with without_gpu(), assumed_timings(**timings):
        takeover = choose_takeover(precision, "auto", q, q, q, padded)
        with_gradient = choose_takeover(precision, "auto", q, q, q.clone().requires_grad_(), padded)
    assert (takeover and takeover.precision, bool(with_gradient)) == (expected, precision == "8bit")


@pytest.mark.parametrize(
    ("architecture", "size", "dtype", "blocks"),
    [
        ("sm_89", 128, torch.bfloat16, (128, 64)),
        ("sm_90", 96, torch.bfloat16, (128, 64)),
        ("sm_90", 128, torch.float32, (128, 64)),
        ("sm_90", 128, torch.bfloat16, (64, 64)),
        ("sm_90", 128, torch.bfloat16, (128, 48)),
    ],
)
def test_the_portable_kernel_takes_what_gluon_cannot(monkeypatch, architecture, size, dtype, blocks):
    monkeypatch.setenv(GLUON_VARIABLE, "1")
    q, _ = meta_problem(tokens=768, size=size, dtype=dtype)
    mask = torch.empty(1, 1, 768 // blocks[0], 768 // blocks[1], dtype=torch.bool, device="meta")
    with without_gpu(architecture) as record:
        layers.block_sparse_attention(q, q, q, mask, block_size=blocks, backend="triton")
    assert record.launches[-1] == "portable_attention"


@pytest.mark.parametrize(
    ("method", "options"),
    [("adaptive", {}), ("rainfusion", {}), ("rainfusion_v1", {}), ("window", {}), ("window", {"window": [3, 8, 8]})],
)
@pytest.mark.parametrize("max_error", [None, 0.1])
def test_planning_and_launching_never_read_from_the_device(method, options, max_error):
    q = torch.empty(2, 4, 1300, 64, dtype=torch.bfloat16, device="meta")
    flags = torch.empty(2, 1300, dtype=torch.bool, device="meta")
    layout = TokenLayout((Span(100), Span.of_grid((5, 15, 16))), flags, flags)
    with without_gpu() as record:
        plan = plan_blocks(method, q, q, layout, 0.8, options, 1, v=q, max_error=max_error, backend="triton")
        execute(q, q, q, plan, 1.0, "triton")
    assert record.launches[-1] == "portable_attention"
    assert plan.work(q, q).is_meta


@pytest.mark.parametrize("entry", ["operator", "own mask", "SparseAttention"])
def test_if_only_8_bits_fail_auto_stays_sparse_and_8bit_raises(monkeypatch, caplog, entry):
    def fault(operator, kernel, arguments):
        is_8bit = "8bit" in operator.variant(*arguments)
        return first_use.fault(kernel.name, arguments[0], (128, "8bit"), lambda _: 1 / 0) if is_8bit else None

    def attend(precision):
        if entry == "operator":
            return layers.sparse_attention(q, q, q, grid=(21, 30, 52), precision=precision)
        if entry == "own mask":
            mask = torch.ones(1, 1, 256, 256, dtype=torch.bool, device="meta")
            return layers.block_sparse_attention(q, q, q, mask, precision=precision)
        return SparseAttention(precision=precision)(q, q, q, grid=(21, 30, 52), layer=5)

    monkeypatch.setattr("mindsd_kit.kernels.dispatch._BACKEND_OF_DEVICE", {"meta": "triton"})
    monkeypatch.setattr(Operator, "_fault", fault)
    q, _ = meta_problem(tokens=32_760)
    with without_gpu() as record, assumed_timings():
        attend("auto")
        with pytest.raises(MindsdError, match="8bit cannot run"):
            attend("8bit")
    assert {"portable_attention", "quantise_rows"} & {*record.launches} == {"portable_attention"}
    assert ("_select" in record.launches) == (entry != "own mask")
    assert ["in 8 bits" in message for message in caplog.messages] == [True]
