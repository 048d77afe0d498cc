import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindsd_kit import arguments, layers
from mindsd_kit.kernels import parts
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.layers import masks
from mindsd_kit.sparse.methods.table import plan_blocks
from tests.support import oracle, plans

GRID = (2, 32, 32)


def adaptive(q, k, v, **more):
    return layers.sparse_attention(q, k, v, **{"grid": GRID, "method": "adaptive", **more})


@settings(max_examples=25)
@given(
    grid=st.tuples(st.integers(1, 3), st.integers(1, 17), st.integers(1, 17)),
    text_len=st.sampled_from([0, 33]),
    sparsity=st.sampled_from([0, 0.7, 1]),
    max_error=st.sampled_from([None, 0.3]),
    order=st.sampled_from(["content", "window"]),
    padded=st.booleans(),
    backend=st.sampled_from(["cpu", "reference"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_output_is_exact_blocks_and_summaries_in_one_softmax(
    grid, text_len, sparsity, max_error, order, padded, backend, dtype
):
    tokens = math.prod(grid) + text_len
    q, k, v = oracle.random_qkv(2, 4, tokens, kv_heads=2, size=24, dtype=dtype)
    real = torch.rand(2, tokens) < 0.8 if padded else None
    shared = {"max_error": max_error, "backend": backend}
    layout = arguments.token_layout(q, k, grid, text_len, "last", real)
    plan = plan_blocks("adaptive", q, k, layout, sparsity, {"order": order}, 0.3, v=v, **shared)
    for tokens_in_order in (plan.query_order, plan.key_order):
        assert (tokens_in_order.sort().values == torch.arange(tokens)).all()
    where = {"grid": grid, "text_len": text_len, "text_position": "last", "key_mask": real}
    out = adaptive(q, k, v, sparsity=sparsity, options={"order": order}, scale=0.3, **where, **shared)
    expected = plans.expected_results(q, k, v, plan, 0.3)[0]
    dense = oracle.attention(q, k, v, real[:, None, None] if padded else None, 0.3)[0]
    if max_error is not None:  # Some rows are exact instead.
        is_exact = (out - dense).norm(dim=3, keepdim=True) < (out - expected).norm(dim=3, keepdim=True)
        expected = torch.where(is_exact, dense, expected)
    oracle.assert_matches(out, expected)
    if sparsity == 0:
        oracle.assert_matches(out, dense)


def test_it_finds_structure_that_position_does_not_show():
    q, k, v = oracle.clustered_qkv(heads=4, kv_heads=2)
    dense = oracle.attention(q, k, v)[0]
    ours = oracle.error(adaptive(q, k, v), dense)
    assert ours < 0.3 * oracle.error(adaptive(q, k, v, options={"order": "window"}), dense)


def test_a_summary_of_equal_keys_is_exact_so_the_budget_goes_elsewhere():
    q, k, v = oracle.random_qkv(heads=1, q_len=2048)
    k[:, :, 256:] = 2 * q.mean(dim=2, keepdim=True).sign()  # Most of the attention goes here.
    out = adaptive(q, k, v, grid=(256, 8), sparsity=0.875, options={"order": "window"})
    oracle.assert_matches(out, oracle.attention(q, k, v)[0])


@pytest.mark.parametrize(("sparsity", "block", "kept"), [(0.7, 100, 3), (0.8, 64, 4), (1, 32, 1)])
def test_each_query_block_keeps_its_share(sparsity, block, kept):
    for q, k, _ in (oracle.random_qkv(2, 2, 1000), torch.zeros(3, 2, 2, 1000, 16)):
        mask, rows, columns = masks.generate("adaptive", q, k, grid=(25, 40), sparsity=sparsity, block_size=(64, block))
        assert (mask.sum(dim=3) == kept).all()
        assert rows.shape == columns.shape == (2, 2, 1000)


@pytest.mark.parametrize("max_error", [None, 0.5])
def test_text_protected_tokens_and_a_given_first_frame_stay_exact(max_error):
    q, k, v = oracle.random_qkv(q_len=20 + 4 * 300)
    protect = (torch.arange(1220) % 100 == 99)[None]
    exact = protect[0] | (torch.arange(1220) < 320)
    where = {"grid": (4, 15, 20), "text_len": 20, "protect": protect, "options": {"protect_first_frame": True}}
    out = adaptive(q, k, v, sparsity=1, max_error=max_error, **where)
    oracle.assert_matches(out[:, :, exact], oracle.attention(q, k, v)[0][:, :, exact])
    # With all other keys equal, their summaries are exact too, so any error would come from a summarised exact key.
    k[:, :, ~exact] = k[:, :, :1]
    oracle.assert_matches(adaptive(q, k, v, sparsity=1, max_error=max_error, **where), oracle.attention(q, k, v)[0])


@pytest.mark.parametrize("method", ["adaptive", "rainfusion"])
def test_a_result_depends_on_nothing_but_its_own_real_tokens(method):
    q, k, v = oracle.clustered_qkv(batch=3)
    real = torch.rand(3, 2048) < 0.9
    state = torch.get_rng_state()
    together = adaptive(q, k, v, key_mask=real, max_error=0.02, method=method)
    assert torch.equal(torch.get_rng_state(), state)
    for i in range(3):
        junk = (x[i, None].masked_fill(~real[i, :, None], math.nan) for x in (q, k, v))
        alone = adaptive(*junk, key_mask=real[i, None], max_error=0.02, method=method)
        assert torch.equal(alone[0][:, real[i]], together[i][:, real[i]])


def test_planning_in_smaller_parts_changes_nothing(monkeypatch):
    q, k, v = oracle.clustered_qkv(batch=2, heads=6, kv_heads=3, tokens=1001)
    whole = adaptive(q, k, v, grid=(13, 77), max_error=0.02)
    monkeypatch.setattr(parts, "elements_at_once", lambda device: 4000)
    assert oracle.error(adaptive(q, k, v, grid=(13, 77), max_error=0.02), whole.double()) < 1e-3


def test_a_head_that_is_not_finite_spoils_no_other():
    q, k, v = oracle.clustered_qkv()
    before = adaptive(q, k, v, max_error=0.05)
    q[0, 1, 5], k[0, 1, 7] = math.nan, math.inf
    assert torch.equal(adaptive(q, k, v, max_error=0.05)[:, 0], before[:, 0])


def test_autocast_and_gradients_do_not_change_the_plan():
    q, k, v = oracle.clustered_qkv()
    expected = adaptive(q, k, v, max_error=0.05)
    with torch.autocast("cpu"):
        assert torch.equal(adaptive(q, k, v, max_error=0.05), expected)
    out = adaptive(q.requires_grad_(), k, v, max_error=0.05)
    assert torch.equal(out, expected)
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="uses Triton's interpreter")
@pytest.mark.full
def test_triton_runs_its_plans():
    pytest.importorskip("triton")
    q, k, v = oracle.clustered_qkv(tokens=400, size=32)
    layout = arguments.token_layout(q, k, (20, 20))
    plan = plan_blocks("adaptive", q, k, layout, 0.7, None, 0.2, v=v, max_error=0.05, backend="triton")
    assert not plan.block_mask.all()
    oracle.assert_matches(execute(q, k, v, plan, 0.2, "triton")[0], plans.expected_results(q, k, v, plan, 0.2)[0])


def test_further_padded_text_changes_nothing_in_the_reference():
    q, k, v = oracle.clustered_qkv(tokens=2048 + 100)
    outputs = []
    for text in (40, 100):
        real = (torch.arange(2048 + text) < 2048 + 40)[None]
        inputs = (x[:, :, : 2048 + text] for x in (q, k, v))
        outputs.append(
            adaptive(*inputs, text_len=text, text_position="last", key_mask=real, backend="reference")[:, :, :2048]
        )
    oracle.assert_matches(outputs[0], outputs[1].double())


def test_it_runs_inside_torch_compile():
    q, k, v = oracle.clustered_qkv()
    compiled = torch.compile(adaptive, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, max_error=0.1), adaptive(q, k, v, max_error=0.1))
