import math

import pytest
import torch

from mindsd_kit import MindsdError, layers
from tests.support import oracle


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("shape", [{"batch": 0}, {"q_len": 0, "k_len": 5}, {"k_len": 0}, {}])
def test_nothing_to_attend_gives_zeros(backend, shape):
    q, k, v = oracle.random_qkv(**shape)
    mask = oracle.random_blocks(q, k, kept=0)
    out, lse = layers.block_sparse_attention(q, k, v, mask, return_lse=True, backend=backend)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full(q.shape[:3], -math.inf))


def test_gradients_match_float64():
    inputs = [x.requires_grad_() for x in oracle.random_qkv(heads=4, kv_heads=2, q_len=70, k_len=50)]
    mask = oracle.random_blocks(*inputs[:2], (16, 16))
    mask[0, 0, 0] = False
    weights = torch.randn_like(inputs[0])
    out = layers.block_sparse_attention(*inputs, mask, block_size=(16, 16))
    expected, _ = oracle.attention(*inputs, oracle.token_mask(mask, (16, 16), 70, 50))
    grads = (torch.autograd.grad((x * weights).sum(), inputs) for x in (out, expected))
    for ours, theirs in zip(*grads, strict=True):
        oracle.assert_matches(ours, theirs)


def test_autocast_does_not_lower_the_precision():
    q, k, v = oracle.random_qkv()
    with torch.autocast("cpu"):
        out = layers.block_sparse_attention(q, k, v, oracle.random_blocks(q, k, kept=1), backend="reference")
    oracle.assert_matches(out, oracle.attention(q, k, v)[0], torch.float32)


def test_compiles_to_one_graph():
    q, k, v = oracle.random_qkv()
    mask = oracle.random_blocks(q, k)
    compiled = torch.compile(layers.block_sparse_attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, mask), layers.block_sparse_attention(q, k, v, mask))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": [1.0]}, "q must be a tensor"),
        ({"q": torch.zeros(2, 200, 16)}, "needs 4 axes"),
        ({"q": torch.zeros(1, 3, 200, 16)}, "multiple"),
        ({"q": torch.zeros(1, 2, 200, 8)}, "head size"),
        ({"q": torch.zeros(1, 2, 200, 16).half()}, "float16"),
        ({"v": torch.zeros(1, 2, 100, 16)}, "k and v need"),
        ({"k": torch.zeros(1, 2, 200, 16, device="meta")}, "one device"),
        ({"block_mask": torch.ones(1, 2, 2, 2)}, "torch.bool"),
        ({"block_mask": torch.ones(1, 2, 2, 3, dtype=torch.bool)}, r"need \[1 or 1, 2 or 1, 2, 2\]"),
        ({"block_size": 128}, "block_size=128"),
        ({"block_size": (0, 128)}, "positive"),
        ({"scale": math.nan}, "scale=nan"),
        ({"layout": "BSDN"}, "layout='BSDN'"),
        ({"backend": "cpuu"}, "did you mean 'cpu'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    q, k, v = oracle.random_qkv()
    with pytest.raises(MindsdError, match=message):
        layers.block_sparse_attention(**{"q": q, "k": k, "v": v, "block_mask": oracle.random_blocks(q, k), **change})
