"""Block plans on the pretend NPU, against float64."""

import dataclasses
import math
import random

import pytest
import torch

from mindsd_kit import layers
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.ordering import inverse, reorder
from mindsd_kit.plan import BlockPlan
from tests.ascend import contracts
from tests.ascend.test_operators import assert_matches, send
from tests.support import oracle
from tests.support.plans import expected_results


def check(q, k, v, plan, scale):
    out, lse = execute(*send(q, k, v), plan.to("npu"), scale, "npu")
    expected, expected_lse = expected_results(q, k, v, plan, scale)
    assert_matches(out, expected)
    # A summary's key is rounded to the dtype, as every other key is.
    rounding = {"atol": 2 * oracle.TOLERANCE[q.dtype], "rtol": oracle.TOLERANCE[q.dtype]} if plan.summary_size else {}
    torch.testing.assert_close(lse.cpu(), expected_lse.float(), **rounding)


@pytest.mark.parametrize("summary_size", [0, 32, 256])
@pytest.mark.parametrize("lengths", [None, [600, 257, 0]])
def test_plans_with_orders_padding_and_summaries(summary_size, lengths):
    q, k, v = oracle.random_qkv(3, 4, 150, 600, 64, kv_heads=2, dtype=torch.bfloat16)
    orders = torch.rand(1, 4, 150).argsort(), torch.rand(3, 1, 600).argsort()
    mask = oracle.random_blocks(q, k, (48, 256))[:, :1]
    check(q, k, v, BlockPlan(mask, (48, 256), *orders, lengths and torch.tensor(lengths), summary_size), 0.2)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= 5)) for n in range(30)])
def test_random_plans(seed):
    pick = random.Random(seed)
    q_len, k_len = pick.choice([1, 128, 301]), pick.choice([1, 100, 128, 256, 400])
    dtype = pick.choice([torch.float16, torch.bfloat16])
    stored = [
        x.transpose(1, 2).contiguous().transpose(1, 2) if pick.random() < 0.6 else x
        for x in oracle.random_qkv(2, 2, q_len, k_len, 64, kv_heads=pick.choice([1, 2]), dtype=dtype)
    ]
    q, k, v = stored
    # Blocks of one query make more heads than the dense operator takes.
    blocks = pick.choice([1, 50, 128]), pick.choice([128, 128, 256, k_len + k_len % 2])
    orders = [
        pick.choice([None, torch.rand(x.shape[:3]).argsort(), torch.rand(1, 1, x.shape[2]).argsort().int()])
        for x in (q, k)
    ]
    lengths = pick.choice([None, torch.tensor([k_len, pick.randint(0, k_len)])])
    plan = BlockPlan(oracle.random_blocks(q, k, blocks), blocks, *orders, lengths, pick.choice([0, blocks[1] // 2]))
    if lengths is not None:
        for head, order in enumerate(plan.orders(q, k)[1].expand(k.shape[:3])[1]):
            k[1, head, order[lengths[1] :]] = v[1, head, order[lengths[1] :]] = math.nan
    check(q, k, v, plan, pick.choice([0.125, 0.125, 1e-4, 0, -0.1]))


def test_an_ascend_950_gets_its_own_softmax_mode(monkeypatch):
    monkeypatch.setattr(contracts, "chip", "Ascend950PR_9599")
    q, k, v = oracle.random_qkv(size=64, dtype=torch.bfloat16)
    check(q, k, v, BlockPlan(oracle.random_blocks(q, k), (128, 128)), 0.125)


def test_eight_bits_are_refused():
    q, k, v = send(*oracle.random_qkv(size=64, dtype=torch.float16))
    plan = dataclasses.replace(BlockPlan(oracle.random_blocks(q, k), (128, 128)).to("npu"), precision="8bit")
    with pytest.raises(RuntimeError, match="no 8bit form"):
        execute(q, k, v, plan, 0.125, "npu")


def test_dense_attention_keeps_a_models_layout():
    q, k, v = (x.transpose(1, 2).contiguous() for x in oracle.random_qkv(2, 4, 30, 40, kv_heads=2, dtype=torch.float16))
    out = layers.fused_attention(*send(q, k, v), layout="BSND", backend="npu")
    assert out.is_contiguous()
    assert_matches(out.transpose(1, 2), oracle.attention(*(x.transpose(1, 2) for x in (q, k, v)))[0])


@pytest.mark.parametrize("shared", [(1, 1), (2, 1), (1, 3), (2, 3)])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0)])
def test_reordering_in_any_storage(shared, axes):
    x, order = torch.randn(2, 3, 7, 4).permute(axes).contiguous().permute(axes), torch.rand(*shared, 7).argsort()
    assert torch.equal(reorder(*send(x, order[..., :5])).cpu(), x.take_along_dim(order[..., :5, None], 2))
    assert torch.equal(inverse(order.to("npu")).cpu(), order.argsort())
