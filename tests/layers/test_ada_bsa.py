"""The selection of `ada_bsa`. test_methods.py has what it shares with other methods."""

import pytest
import torch

from mindsd_kit import SparseAttention
from mindsd_kit.layers import masks
from mindsd_kit.sparse.methods import ada_bsa
from tests.support import oracle
from tests.support.ada_bsa import block_mask


@pytest.mark.parametrize(("keep_sink", "keep_recent"), [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize(("sparsity", "cdf_threshold"), [(0, 0.6), (0.7, 1), (0.6, 0.45), (0, 0), (1, 1)])
def test_selection(sparsity, cdf_threshold, keep_sink, keep_recent, monkeypatch):
    monkeypatch.setattr(ada_bsa, "_SCORES_AT_ONCE", 2500)  # three query blocks at a time
    q, k, _ = oracle.random_qkv(2, 4, 3 * 11 * 11, kv_heads=2)
    settings = {
        "sparsity": sparsity,
        "cdf_threshold": cdf_threshold,
        "keep_sink": keep_sink,
        "keep_recent": keep_recent,
    }
    mask, *orders = masks.generate("ada_bsa", 6 * q, k, grid=(3, 11, 11), block_size=(32, 32), **settings)
    assert torch.equal(mask, block_mask(6 * q, k, block=32, **settings))
    assert all(torch.equal(order, torch.arange(363)) for order in orders)


def test_a_peaked_head_keeps_fewer_blocks_than_a_flat_one():
    codes = 3 * torch.eye(10).repeat_interleave(128, dim=0)
    q = 3 * torch.stack([codes.roll(256, 0), 0 * codes])[None]
    options = {"cdf_threshold": 0.85, "keep_sink": False, "keep_recent": False}
    peaked, flat = masks.generate("ada_bsa", q, codes[None, None], grid=(32, 40), sparsity=0, **options)[0][0]
    assert torch.equal(peaked, torch.eye(10, dtype=torch.bool).roll(2, 0))
    assert (flat.sum(dim=1) == 9).all()


def test_yaml_names_it(tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text("method: ada_bsa\nsparsity: 0\nmax_error: null\noptions: {cdf_threshold: 50%, keep_sink: false}\n")
    q, k, v = oracle.random_qkv(q_len=31 * 41)
    attention = SparseAttention(path, min_tokens=0)
    allowed = oracle.token_mask(block_mask(q, k, cdf_threshold=0.5, keep_sink=False), (128, 128), 1271, 1271)
    oracle.assert_matches(attention(q, k, v, grid=(31, 41), layer=0), oracle.attention(q, k, v, allowed)[0])
