"""What a transformer that is not diffusers' needs from `SparseAttention`."""

import copy

import pytest
import torch

from mindsd_kit import MindsdError, SparseAttention
from tests.patching.test_ulysses import torchrun
from tests.support import oracle

GRID, REFERENCES, TEXT, TOKENS = (3, 15, 17), [(19, 21), (2, 5, 7)], 37, 1271
CONFIG = {"method": "rainfusion", "sparsity": 0.8, "min_tokens": 0}


@pytest.mark.parametrize("text_position", ["first", "last"])
@pytest.mark.parametrize("method", ["auto", "rainfusion", "rainfusion_v1", "window", "ada_bsa", "dense"])
def test_references_with_nothing_skipped_equal_dense(method, text_position):
    q, k, v = oracle.random_qkv(2, 2, TOKENS, kv_heads=1)
    real = torch.rand(2, TOKENS) < 0.9
    tokens = {"grid": GRID, "references": REFERENCES, "text_len": TEXT, "text_position": text_position}
    out = SparseAttention(CONFIG, method=method, sparsity=0)(q, k, v, layer=0, key_mask=real, **tokens)
    oracle.assert_matches(out, oracle.attention(q, k, v, real[:, None, None])[0])


@pytest.mark.parametrize("text_position", ["first", "last"])
def test_a_reference_is_cut_into_windows_of_its_own_grid(text_position):
    """Each picture token looks for one 8×16 window of the reference, which is a block only in the right order."""
    row, column = torch.cartesian_prod(torch.arange(16), torch.arange(48)).T
    codes = 12 * torch.eye(16)[row // 8 * 3 + column // 16]
    parts = [torch.stack([codes, 0 * codes]), torch.stack([codes, codes]), torch.zeros(2, TEXT, 16)]
    q, k = torch.cat(parts if text_position == "last" else [parts[2], *parts[:2]], dim=1)[:, None, None]
    v = torch.randn_like(k)

    def error(reference):
        tokens = {"grid": (16, 48), "references": [reference], "text_len": TEXT, "text_position": text_position}
        return oracle.error(
            SparseAttention(CONFIG, sparsity=1)(q, k, v, layer=0, **tokens), oracle.attention(q, k, v)[0]
        )

    assert error((16, 48)) < oracle.TOLERANCE[torch.float32]
    assert error((48, 16)) > 0.1


def test_protected_references_are_exact():
    q, k, v = oracle.random_qkv(q_len=TOKENS)
    start = TEXT + 3 * 15 * 17
    protect = torch.arange(TOKENS)[None] >= start
    out = SparseAttention(CONFIG)(q, k, v, grid=GRID, references=REFERENCES, text_len=TEXT, protect=protect, layer=0)
    expected = oracle.attention(q, k, v)[0]
    oracle.assert_matches(out[:, :, start:], expected[:, :, start:])
    assert oracle.error(out, expected) > 0.1


@pytest.mark.parametrize("method", ["adaptive", "rainfusion", "ada_bsa"])
def test_a_rule_sets_an_error_limit_that_holds_with_references(method, tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text(f"method: {method}\nsparsity: 0.9\nmin_tokens: 0\nrules:\n  - {{layers: 1, max_error: 0.02}}\n")
    q, k, v = oracle.clustered_qkv(2, 2, TOKENS, kv_heads=1, spread=0.5)
    real = torch.arange(TOKENS) >= torch.tensor([[0], [20]])
    attention, dense = SparseAttention(path), oracle.attention(q, k, v, real[:, None, None])[0]
    tokens = {"grid": GRID, "references": REFERENCES, "text_len": TEXT, "key_mask": real}
    free, limited = (oracle.head_errors(attention(q, k, v, layer=layer, **tokens), dense) for layer in range(2))
    assert limited.max() <= 1.25 * 0.02 < free.max() / 2  # the estimate's margin, as in test_error_limit.py
    assert attention.report().error == pytest.approx(float(limited.mean()), abs=0.25 * 0.02)
    assert attention.report().worst_layer.layer == 1


@pytest.mark.parametrize(
    ("references", "message"),
    [
        ((19, 21), r"references\[0\]=19 must be"),
        ([(19, 0)], r"references\[0\]=\(19, 0\)"),
        (399, "references=399 must be a list"),
        ([(19, 21)], r"references=\[\(19, 21\)\] and text_len=37 make 1201 tokens, but q has 1271"),
    ],
)
def test_bad_references(references, message):
    with pytest.raises(MindsdError, match=message):
        SparseAttention()(*oracle.random_qkv(q_len=TOKENS), grid=GRID, references=references, text_len=TEXT, layer=0)


@pytest.mark.parametrize("method", ["rainfusion", "dense"])
def test_autocast_applies_as_it_does_to_sdpa(method):
    q, k, v = oracle.random_qkv(dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):  # Norms and rotary embeddings often leave Q and K in float32.
        out = SparseAttention(CONFIG, method=method, sparsity=0)(q.float(), k.float(), v, grid=(10, 20), layer=0)
    assert out.dtype == torch.bfloat16
    oracle.assert_matches(out, oracle.attention(q, k, v)[0])


def test_a_copied_model_counts_its_own_calls():
    qkv, attention = oracle.random_qkv(), SparseAttention(CONFIG)
    attention(*qkv, grid=(10, 20), layer=0)
    duplicate = copy.deepcopy(attention)
    duplicate(*qkv, grid=(10, 20), layer=1)
    assert (attention.report().sparse_calls, duplicate.report().sparse_calls) == (1, 2)


@pytest.mark.full
def test_fsdp_on_two_processes_equals_one(tmp_path, pytestconfig):
    assert torchrun(tmp_path, pytestconfig.rootpath, "-m", "tests.support.fsdp_worker").count("all compared") == 2
