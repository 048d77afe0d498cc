"""Both Triton attention kernels: on a GPU if there is one, else in the interpreter, with a model of sm_90 for Gluon."""

import contextlib
import math
import random
from dataclasses import replace

import pytest
import torch

from mindsd_kit import layers
from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.attention import reference
from mindsd_kit.kernels.attention.case import long_sum
from mindsd_kit.kernels.attention.execute import empty_output
from mindsd_kit.kernels.attention.triton import HOPPER, PORTABLE
from mindsd_kit.kernels.attention.triton.settings import LAUNCH_SETTINGS
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.plan import BlockPlan
from tests.support import oracle
from tests.support.devices import DEVICE, needs_interpreter
from tests.support.plans import expected_results, random_problem, with_gains

if why_not := gpu.refusal(torch.zeros(1, device=DEVICE)):
    pytest.skip(why_not, allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN in the interpreter
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
DTYPES = list(dict.fromkeys([torch.float32, torch.float16, HALF]))
PRECISIONS = ["full", "8bit"]


def runner(kernel, device):
    def run(q, k, v, plan, scale=0.3):
        q, k, v = (x.to(device) for x in (q, k, v))
        out, lse = empty_output(q, v).fill_(math.nan), q.new_full(q.shape[:3], math.nan, dtype=torch.float32)
        kernel.run(q, k, v, plan.to(device), scale, out, lse)
        return out.cpu(), lse.cpu()

    return run


@contextlib.contextmanager
def gluon_on(device):
    if gpu.architecture(device) != "sm_90":
        pytest.skip("the Gluon kernel needs sm_90")
    from tests.support.gluon_model import modelled_hopper

    with modelled_hopper() if gpu.interpreted() else contextlib.nullcontext():
        yield runner(HOPPER, device)


@pytest.fixture
def portable(device):
    return runner(PORTABLE, device)


@pytest.fixture
def gluon(device):
    with gluon_on(device) as run:
        yield run


@pytest.fixture(params=["portable", pytest.param("gluon", marks=pytest.mark.full)])  # Gluon is opt-in.
def either(request, device):
    return request.getfixturevalue(request.param)


def assert_matches(out, expected):
    # In half types, the kernel rounds the probabilities and the summaries as well as the output.
    assert oracle.error(out, expected) <= oracle.TOLERANCE[out.dtype] * (2 if out.element_size() == 2 else 1)


def check(run, q, k, v, plan, scale=0.3):
    (out, lse), (expected, expected_lse) = run(q, k, v, plan, scale), expected_results(q, k, v, plan, scale)
    if plan.precision == "full":
        assert_matches(out, expected)
        torch.testing.assert_close(lse, expected_lse.float(), rtol=1e-5, atol=4 * oracle.TOLERANCE[q.dtype])
        return
    # Weights are rounded against a running peak, so the output errs as much as the reference's, but not alike.
    rounded, rounded_lse = reference.compute(q, k, v, plan, scale)
    assert oracle.error(out, expected) <= min(1.25 * oracle.error(rounded, expected) + 0.004, 0.07)
    assert torch.equal(lse == -math.inf, expected_lse == -math.inf)
    assert oracle.error(lse.nan_to_num(neginf=0), rounded_lse.nan_to_num(neginf=0)) < 5e-4


def seeds(quick, count):
    return [pytest.param(seed, marks=[pytest.mark.full] * (seed not in quick)) for seed in range(count)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", seeds((1, 2, 3, 5, 6, 7, 8, 13), 16))
def test_random_plans(portable, seed, dtype):
    check(portable, *random_problem(seed, dtype, sizes=(24, 64)))


@pytest.mark.parametrize("seed", seeds((1, 5, 6, 11, 13), 16))
def test_random_plans_in_8_bits(portable, seed, monkeypatch):
    monkeypatch.setattr(gpu, "STAND_IN", "sm_80" if seed % 3 == 2 else "sm_90")  # the first has no FP8
    q, k, v, plan = random_problem(seed, DTYPES[seed % len(DTYPES)], sizes=(24, 64))
    check(portable, q, k + 2, v - 1, replace(plan, precision="8bit"))


@pytest.mark.parametrize("shared_mask", [False, True])
def test_summaries_take_their_gains(portable, shared_mask):
    q, k, v = oracle.random_qkv(2, 4, 20, 150, kv_heads=2)
    mask = oracle.random_blocks(q[:1, :1] if shared_mask else q, k, (128, 32), kept=0.3)
    check(portable, q, k, v, with_gains(BlockPlan(mask, (128, 32), summary_size=16), k))


def tiled_problem(seed, precision, k_len=None):
    """What both kernels take, with enough keys to go round the pipeline stages."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    k_len, k_block = k_len or pick.randint(900, 1100), (32, 64, 128, 96)[seed % 4]
    q, k, v = oracle.random_qkv(2, 2, 140, k_len, (64, 128)[seed // 2 % 2], kv_heads=1, dtype=HALF)
    mask = oracle.random_blocks(q, k, (128, k_block), kept=0.7)[:, : pick.randint(1, 2)]
    mask[0, 0, 1] = False
    orders = torch.rand(2, 2, 140).argsort().int(), torch.rand(1, 1, k_len).argsort()
    lengths = torch.tensor([k_len, pick.randint(1, k_len)])
    for x in (k, v):
        x[1, 0, orders[1][0, 0, lengths[1] :]] = math.nan
    return q, k, v, with_gains(BlockPlan(mask, (128, k_block), *orders, lengths, (32, 0, 16)[seed % 3], precision), k)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", seeds((0,), 4))
def test_long_lists(either, seed, precision):
    check(either, *tiled_problem(seed, precision), scale=0.12)


@pytest.mark.parametrize("precision", ["full", pytest.param("8bit", marks=pytest.mark.full)])
@pytest.mark.parametrize("launch", range(1, LAUNCH_SETTINGS))
def test_other_launch_settings(portable, launch, precision):
    from triton.runtime.errors import OutOfResources

    q, k, v = oracle.random_qkv(1, 1, 200, size=64, dtype=HALF)
    plan = BlockPlan(oracle.random_blocks(q, k, (128, 64)), (128, 64), summary_size=32, precision=precision)
    try:
        check(portable, q, k, v, replace(plan, launch=launch))
    except OutOfResources:
        pytest.skip("it does not fit this GPU, so a profile would drop it")


@pytest.mark.parametrize("size", [64, pytest.param(128, marks=pytest.mark.full)])
def test_fp8_sums_in_several_runs(either, size, monkeypatch):
    monkeypatch.setattr("mindsd_kit.kernels.attention.triton.settings.FP8_RUN", 128)
    q, k, v = oracle.random_qkv(1, 1, 150, 600, size, dtype=HALF)
    mask = torch.ones(1, 1, 2, 10, dtype=torch.bool)
    mask[0, 0, 1, 2:6] = False
    rising = torch.linspace(0.5, 1.5, 600)[:, None].to(HALF)  # so that the peak moves after each run
    plan = BlockPlan(mask, (128, 64), torch.rand(1, 1, 150).argsort(), summary_size=32, precision="8bit")
    check(either, q, k * rising, v + 3 * rising, plan, 0.1)


@pytest.mark.full
def test_the_first_use_case_of_a_long_sum(device):
    (out, expected, limit), (lse, expected_lse) = long_sum(PORTABLE.run, SeededTensors(device, HALF), 64, 64, (128, 64))
    assert oracle.error(out.cpu(), expected) < 0.8 * limit
    assert oracle.error(lse.cpu(), expected_lse) < 1e-4


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_a_scale_that_is_not_positive(either, scale, precision):
    q, k, v = oracle.random_qkv(1, 1, 20, 200, 64, dtype=HALF)
    mask = torch.tensor([[[[True, False, True, True]]]])
    check(either, q, k + 1, v, BlockPlan(mask, (128, 64), summary_size=32, precision=precision), scale)


@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 3), (32, 32), (72, 72), (96, 40), (128, 128), (40, 256), (256, 256)]
)
def test_head_sizes(portable, size, value_size):
    q, k, _ = oracle.random_qkv(1, 2, 130, 300, size, kv_heads=1, dtype=HALF)
    check(
        portable,
        q,
        k,
        torch.randn(1, 1, 300, value_size).to(HALF),
        BlockPlan(oracle.random_blocks(q, k), (128, 128)),
        0.1,
    )


def test_logits_far_beyond_float16(either):
    q, k, v = oracle.random_qkv(size=64, dtype=torch.float16)
    out, _ = either(q * 200, k * 200, v, BlockPlan(oracle.random_blocks(q, k, kept=1), (128, 128)))
    assert_matches(out, oracle.attention(q * 200, k * 200, v, scale=0.3)[0])


@pytest.mark.parametrize(("kernel", "k_block"), [("portable", 64), ("portable", 25), ("gluon", 32)])
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_nan_reaches_exactly_the_queries_that_attend_it(request, device, kernel, k_block, spoiled):
    qkv = q, k, _ = oracle.random_qkv(heads=1, q_len=256, k_len=150, size=64, dtype=HALF)
    mask = oracle.random_blocks(q, k, (128, k_block), kept=1)
    for token in (3, 149):  # in the first piece, and in the ragged one
        qkv[spoiled][0, 0, token], mask[0, 0, 0, token // k_block] = math.nan, False
    out, _ = request.getfixturevalue(kernel)(*qkv, BlockPlan(mask, (128, k_block)))
    assert out[0, 0, :128].isfinite().all()
    assert out[0, 0, 128:].isnan().all()


def test_8_bits_hide_no_nan(either):
    q, k, v = oracle.random_qkv(heads=3, q_len=5, k_len=40, size=64, dtype=HALF)
    q[0, 0, 2, 7] = k[0, 1, 9, 7] = v[0, 2, 9, 7] = math.nan
    out, _ = either(q, k, v, BlockPlan(oracle.random_blocks(q, k, kept=1), (128, 128), precision="8bit"))
    assert torch.equal(out.isnan(), oracle.attention(q, k, v)[0].isnan())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_sample_that_is_all_padding_gives_zeros(either, precision):
    q, k, v = oracle.random_qkv(heads=1, q_len=5, k_len=40, size=64, dtype=HALF)
    plan = BlockPlan(oracle.random_blocks(q, k, kept=1), (128, 128), None, None, torch.tensor([0]), 32, precision)
    out, lse = either(q, k * math.nan, v * math.nan, plan)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_heads_in_two_halves_give_the_same_bits(portable, precision, monkeypatch):
    q, k, v = oracle.random_qkv(2, 6, 9, 70, kv_heads=3, dtype=HALF)
    orders = torch.rand(2, 6, 9).argsort(), torch.rand(1, 3, 70).argsort()
    plan = BlockPlan(oracle.random_blocks(q, k, (128, 64)), (128, 64), *orders, precision=precision)
    whole = portable(q, k, v, plan)
    monkeypatch.setattr("mindsd_kit.kernels.attention.triton.launch._LIST_SHARE", {precision: 0})
    assert all(map(torch.equal, portable(q, k, v, plan), whole))


@needs_interpreter
@pytest.mark.parametrize("fault", ["a barrier waits for one arrival too many", "a stage is freed by one consumer"])
def test_the_model_of_sm_90_notices_a_wrong_barrier(gluon, monkeypatch, fault):
    from tests.support.gluon_model import Barrier

    q, k, v = oracle.random_qkv(1, 2, 200, 700, 64, kv_heads=1, dtype=HALF)
    update, is_stuck = Barrier.update, "too many" in fault

    def miscount(barrier, arrivals, byte_count):
        update(barrier, arrivals * (1 if barrier.count == 1 else 0 if is_stuck else 2), byte_count)

    monkeypatch.setattr(Barrier, "update", miscount)
    with pytest.raises(Exception, match="Deadlock" if is_stuck else "overwritten|Deadlock"):
        gluon(q, k, v, BlockPlan(oracle.random_blocks(q, k, kept=1), (128, 128)))


@needs_interpreter  # A sparse file stands in for 8 GB.
def test_offsets_past_32_bits(portable, tmp_path):
    stride = 2**31 - 16  # fits 32 bits, but twice it does not
    storage = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2 * stride + 64, dtype=torch.float16)
    x = storage.as_strided((1, 3, 2, 32), (0, stride, 32, 1)).copy_(torch.randn(3, 2, 32))
    for y in (x, x.transpose(1, 2)):
        out, _ = portable(y, y, y, BlockPlan(torch.ones(1, 1, 1, 1, dtype=torch.bool), (3, 3)))
        assert_matches(out, oracle.attention(y, y, y, scale=0.3)[0])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_dense_attention_by_name(device, precision):
    q, k, v = oracle.random_qkv(2, 2, 40, 70, 24, dtype=HALF if precision == "8bit" else torch.float32)
    real = torch.rand(2, 1, 1, 70) < 0.5
    *inputs, mask = (x.to(device) for x in (q, k, v, real))
    out = layers.fused_attention(*inputs, mask=mask, backend="triton", precision=precision).cpu()
    expected, _ = oracle.attention(q, k, v, real)
    if precision == "8bit":
        assert 0.01 < oracle.error(out, expected) < 0.05
    else:
        assert_matches(out, expected)


@pytest.mark.full
def test_a_patched_pipeline(device):
    from mindsd_kit import patch
    from tests.support import pipelines

    job, results = pipelines.wan(), []
    job.pipe.to(device)
    for name in ("prompt_embeds", "negative_prompt_embeds"):  # The pipeline leaves them where they are.
        job.arguments[name] = job.arguments[name].to(device)
    for backend in ("triton", "reference"):
        handle = patch(job.pipe, "rainfusion", backend=backend, min_tokens=0, dense_first_layers=2)
        results.append(job(num_inference_steps=1, num_frames=9, height=208, width=208).cpu())
        assert (handle.report().backend, handle.report().sparse_calls) == (backend, 1)
    assert_matches(*results)
