import math

import pytest
import torch
from einops import rearrange

from mindsd_kit import MindsdError, layers
from tests.support import oracle


def merged(x):
    return rearrange(x, "b n s d -> (b s) (n d)")


def problem(dtype=torch.float64, k_len=7):
    q, k, v = oracle.random_qkv(2, 2, 5, k_len, 4, dtype=dtype)
    mask = torch.where(torch.rand(2, 1, 5, k_len) < 0.3, -10000.0, 0.0).to(dtype)
    mask[..., 0] = 0
    return q, k, v[..., :3], mask


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("keep_prob", [1, 0.6])
def test_forward(dtype, keep_prob):
    q, k, v, mask = problem(dtype)
    torch.manual_seed(3)
    out, probabilities, kept = layers.fused_attention_score_fwd(q, k, v, mask, 0.37, keep_prob)
    expected = (q.double() @ k.double().mT * 0.37 + mask).softmax(dim=3)
    assert (kept.dtype, kept.shape) == (torch.uint8, (expected.numel(),))
    oracle.assert_matches(probabilities, expected)
    expected_out = merged(expected * kept.view_as(expected) / keep_prob @ v.double())
    oracle.assert_matches(out, expected_out)
    torch.manual_seed(3)
    oracle.assert_matches(layers.fused_attention_score(q, k, v, mask, 0.37, keep_prob), expected_out)


def test_dropout_follows_the_generator_and_does_not_repeat():
    def draw(keep_prob=0.8):
        return layers.fused_attention_score_fwd(*qkv, None, 1.0, keep_prob)[2]

    qkv = oracle.random_qkv()
    state = torch.get_rng_state()
    assert draw(1.0).all()
    assert torch.equal(torch.get_rng_state(), state)
    first, second = draw(), draw()
    assert not torch.equal(first, second)
    assert first.float().mean() == pytest.approx(0.8, abs=0.01)
    torch.set_rng_state(state)
    assert torch.equal(draw(), first)


@pytest.mark.parametrize("keep_prob", [1, 0.6])
def test_gradcheck(keep_prob):
    def seeded(*inputs):
        torch.manual_seed(1)
        return layers.fused_attention_score(*inputs, 0.5, keep_prob)

    assert torch.autograd.gradcheck(seeded, [x.clone().requires_grad_() for x in problem()])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_backward_and_grad_equal_autograd_with_the_same_dropout(transposed, kv_heads):
    q, k, v, mask = problem()
    swap = (lambda x: x.mT) if transposed else (lambda x: x)
    inputs = [x.clone().requires_grad_() for x in (swap(q), swap(k[:, :kv_heads]), v[:, :kv_heads])]
    out, probabilities, kept = layers.fused_attention_score_fwd(*inputs, mask, 0.5, 0.7, transposed, transposed)
    grad = torch.randn_like(out)
    expected = torch.autograd.grad(out, inputs, grad)
    arguments = (grad, probabilities, *inputs, kept, 0.5, 0.7, transposed, transposed)
    torch.testing.assert_close(layers.fused_attention_score_backward(*arguments), expected)
    flat = [merged(x) for x in (swap(expected[0]), swap(expected[1]), expected[2])]
    torch.testing.assert_close(layers.fused_attention_score_grad(*arguments), flat)


def test_transpose_flags():
    q, k, v, mask = problem(k_len=5)
    plain, probabilities, _ = layers.fused_attention_score_fwd(q, k, v, mask, 0.5, 1)
    torch.testing.assert_close(
        layers.fused_attention_score(q.mT, k.mT, v.mT, mask, 0.5, 1, True, True, False, True), plain
    )
    swapped = layers.fused_attention_score(q, k, v, mask, 0.5, 1, bmm_score_transpose_a=True)
    torch.testing.assert_close(swapped, merged(probabilities.mT @ v))


@pytest.mark.parametrize("keep_prob", [1, 0.5])
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(keep_prob):
    q, k, v, mask = problem()
    mask[0, :, 0] = -math.inf
    out = layers.fused_attention_score(q.requires_grad_(), k, v, mask, 0.5, keep_prob)
    out.sum().backward()
    assert not out[0].any()
    assert q.grad.isfinite().all()


@pytest.mark.parametrize(
    "change",
    [
        {"value_transpose": True},
        {"dx_transpose": True},
        {"bmm_score_transpose_a": True},
        {"keep_prob": 0},
        {"keep_prob": 1.5},
        {"attention_mask": torch.ones(5, 7, dtype=torch.bool)},
    ],
)
def test_refusals(change):
    with pytest.raises(MindsdError, match=next(iter(change))):
        layers.fused_attention_score(*problem()[:3], **{"attention_mask": None, "scale": 1, "keep_prob": 1, **change})
