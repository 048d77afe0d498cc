import pytest
import torch
import torch.nn.functional as F

from mindsd_kit import layers
from tests.support import oracle


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("q_len", "k_len", "size"), [(129, 1000, 64), (515, 255, 72), (256, 640, 256)])
def test_error_against_float64_and_sdpa(backend, layout, dtype, q_len, k_len, size):
    q, k, v = oracle.random_qkv(2, 4, q_len, k_len, size, kv_heads=2, dtype=dtype)
    mask = oracle.random_blocks(q, k)
    allowed = oracle.token_mask(mask, (128, 128), q_len, k_len)
    expected, expected_lse = oracle.attention(q, k, v, allowed)

    swap = (lambda x: x.transpose(1, 2).contiguous()) if layout == "BSND" else (lambda x: x)
    out, lse = layers.block_sparse_attention(
        *map(swap, (q, k, v)), mask, layout=layout, return_lse=True, backend=backend
    )

    sdpa_error = oracle.error(F.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True), expected)
    assert oracle.error(swap(out), expected) <= (1e-5 if dtype == torch.float32 else 2 * sdpa_error)
    assert out.is_contiguous()
    torch.testing.assert_close(lse, expected_lse.float())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_logits_far_beyond_float16(backend):
    q, k, v = oracle.random_qkv(size=64, dtype=torch.float16)
    q, k = q * 200, k * 200
    out = layers.block_sparse_attention(q, k, v, oracle.random_blocks(q, k, kept=1), backend=backend)
    oracle.assert_matches(out, oracle.attention(q, k, v)[0])


def test_long_sums_stay_accurate():
    q, k, v = oracle.random_qkv(heads=1, q_len=16, k_len=100_000)
    out = layers.block_sparse_attention(q, k, v + 3, oracle.random_blocks(q, k, kept=1), backend="cpu")
    oracle.assert_matches(out, oracle.attention(q, k, v + 3)[0])
