import math

import pytest
import torch

from mindsd_kit import MindsdError, layers
from tests.support import oracle
from tests.support.layouts import in_layout

LAYOUTS = ["BNSD", "BSND", "BSH", "SBH", "TND"]


def assert_matches(out, expected):
    # Torch's half-type kernels round the probabilities as well as the output.
    assert out.shape == expected.shape
    assert oracle.error(out, expected) <= oracle.TOLERANCE[out.dtype] * (2 if out.element_size() == 2 else 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("extras", ["none", "bool", "additive", "bool and bias", "additive and bias"])
def test_every_layout_and_mask(layout, dtype, causal, extras):
    batch = 1 if layout == "TND" else 2
    q, k, v = oracle.random_qkv(batch, 6, 37, 53, 24, kv_heads=2, dtype=dtype)
    allowed = torch.rand(batch, 1, 37, 53) < (1 if extras == "none" else 0.7)
    allowed[:, :, 5] = extras == "none"
    additive = torch.zeros(allowed.shape).masked_fill(~allowed, -math.inf)
    mask = allowed if "bool" in extras else additive if "additive" in extras else None
    bias = torch.randn(6, 37, 53).to(dtype) if "bias" in extras else None

    inputs = (in_layout(x, layout) for x in (q, k, v))
    out = layers.fused_attention(*inputs, mask=mask, bias=bias, causal=causal, scale=0.3, layout=layout, num_heads=6)
    expected, _ = oracle.attention(q, k, v, allowed.tril() if causal else allowed, 0.3, bias)
    assert out.dtype == dtype
    assert_matches(out, in_layout(expected, layout))


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
@pytest.mark.parametrize("padded", [False, True])
def test_long_sequences_on_each_back_end(backend, padded):
    q, k, v = oracle.random_qkv(3, 4, 530, 601, kv_heads=2)
    mask = torch.rand(3, 1, 1, 601) < torch.tensor([0.5, 1, 0]).view(3, 1, 1, 1) if padded else None
    out = layers.fused_attention(q, k, v[..., :9], mask=mask, backend=backend)
    assert_matches(out, oracle.attention(q, k, v[..., :9], mask)[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [False, True])
def test_ragged_batches(layout, causal):
    q_lens, kv_lens = [20, 0, 7, 3], [9, 4, 25, 0]
    q, k, v = oracle.random_qkv(4, 2, 20, 25)
    real_q, real_k = (torch.arange(n) < torch.tensor(lens)[:, None] for n, lens in ((20, q_lens), (25, kv_lens)))
    allowed, bias = real_q[:, None, :, None] & real_k[:, None, None], torch.randn(4, 1, 1, 25)
    expected, _ = oracle.attention(q, k, v, allowed.tril() if causal else allowed, bias=bias)

    def arrange(x, real):
        return in_layout(x, layout)[real.flatten()] if layout == "TND" else in_layout(x, layout)

    k, v = (arrange(x.masked_fill(~real_k[:, None, :, None], math.nan), real_k) for x in (k, v))
    bias = bias[:, 0, 0][real_k] if layout == "TND" else bias
    lengths = {"q_lens": q_lens, "kv_lens": torch.tensor(kv_lens)}
    out = layers.fused_attention(
        arrange(q, real_q), k, v, bias=bias, causal=causal, layout=layout, num_heads=2, **lengths
    )
    assert_matches(out, arrange(expected, real_q))


@pytest.mark.parametrize("scale", [0.0, -0.25])
def test_causal_with_a_scale_that_is_not_positive(scale):
    q, k, v = oracle.random_qkv()
    expected, _ = oracle.attention(q, k, v, torch.ones(200, 200, dtype=torch.bool).tril(), scale)
    assert_matches(layers.fused_attention(q, k, v, causal=True, scale=scale), expected)


def test_a_wide_bias_does_not_overflow_half_inputs():
    q, k, v = oracle.random_qkv(dtype=torch.float16)
    bias = 1e5 + torch.randn(200, 200, dtype=torch.float64).round()
    assert_matches(layers.fused_attention(q, k, v, bias=bias), oracle.attention(q, k, v, bias=bias)[0])


def test_ragged_gradients():
    inputs = [in_layout(x, "TND").requires_grad_() for x in oracle.random_qkv(q_len=7, size=3, dtype=torch.float64)]
    assert torch.autograd.gradcheck(lambda *qkv: layers.fused_attention(*qkv, layout="TND", q_lens=[3, 4]), inputs)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("BSH", {}, "needs num_heads"),
        ("BSH", {"num_heads": 5}, "does not split"),
        ("BNSD", {"num_heads": 5}, "q has 2 heads"),
        ("BNSD", {"mask": torch.ones(200, 200, dtype=torch.uint8)}, "True where attention is allowed"),
        ("BNSD", {"mask": torch.ones(3, 200, dtype=torch.bool)}, "does not broadcast"),
        ("BNSD", {"bias": torch.ones(200, dtype=torch.bool)}, "floating"),
        ("BNSD", {"kv_lens": [201]}, "at most"),
        ("BNSD", {"causal": "no"}, "True or False"),
        ("TND", {"q_lens": [50, 200]}, "running totals"),
    ],
)
def test_bad_arguments_are_named(layout, change, message):
    with pytest.raises(MindsdError, match=message):
        layers.fused_attention(*(in_layout(x, layout) for x in oracle.random_qkv()), layout=layout, **change)
