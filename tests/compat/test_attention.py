import inspect
import math

import pytest
import torch

from mindsd_kit import MindsdError, SparseAttention, compat, layers
from mindsd_kit.layers import masks
from tests.support import oracle
from tests.support.ada_bsa import block_mask

GRID, TEXT, TOKENS = (5, 13, 18), 100, 1270
RF = {"sparse_type": "rf_v2", "latent_shape_q": GRID, "txt_len": TEXT}
ADA = {"sparse_type": "ada_bsa"}


def bsnd(*tensors):
    return [x.transpose(1, 2).contiguous() for x in tensors]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_signatures_are_mindiesds():
    assert signature(compat.sparse_attention) == (
        "(q, k, v, attn_mask=None, scale=None, is_causal=False, head_num=1, input_layout='BNSD', inner_precise=0, "
        "sparse_type=None, txt_len=0, block_size=128, latent_shape_q=None, latent_shape_k=None, video_spans=None, "
        "keep_sink=True, keep_recent=True, cdf_threshold=1.0, sparsity=0.0, precision='bf16', **kwargs)"
    )
    assert signature(compat.attention_forward) == (
        "(query, key, value, attn_mask=None, scale=None, fused=True, head_first=False, **kwargs)"
    )


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["none", "bool", "uint8", "ones and zeros", "additive", "zeros", "bias"])
def test_attention_forward(kind, fused):
    q, k, v = oracle.random_qkv(2, 4, 37, 53, kv_heads=2)
    allowed, bias = torch.rand(2, 1, 37, 53) < 0.5, torch.randn(37, 53)
    mask, meaning = {
        "none": (None, {}),
        "bool": (allowed, {"allowed": allowed}),
        "uint8": (allowed.byte(), {"allowed": allowed}),
        "ones and zeros": (allowed.float(), {"allowed": allowed} if fused else {"bias": allowed}),
        "additive": (allowed.float().log(), {"allowed": allowed}),
        "zeros": (0 * bias, {}),
        "bias": (bias, {"bias": bias}),
    }[kind]
    expected = oracle.attention(q, k, v, scale=0.3, **meaning)[0]
    oracle.assert_matches(compat.attention_forward(q, k, v, mask, 0.3, fused, True), expected)
    hints = {"opt_mode": "manual", "op_type": "ascend_laser_attention", "layout": "BNSD"}
    out = compat.attention_forward(*bsnd(q, k, v), mask, 0.3, fused, **hints)
    oracle.assert_matches(out.view(2, 37, -1), expected.transpose(1, 2).flatten(2))


def test_no_sparse_type_is_dense_and_honours_the_mask_and_causality():
    q, k, v = oracle.random_qkv(2, 3, 70)
    allowed = torch.rand(70, 70) < 0.7
    oracle.assert_matches(compat.sparse_attention(q, k, v), oracle.attention(q, k, v)[0])
    out = compat.sparse_attention(q, k, v, allowed, is_causal=True, txt_len=10, latent_shape_q=[3, 4, 5])
    oracle.assert_matches(out, oracle.attention(q, k, v, allowed.tril())[0])


@pytest.mark.parametrize(("sparse_type", "dtype"), [("rf_v2", torch.float16), ("rf_v3", torch.float32)])
def test_rf_is_rainfusion_with_a_selection_for_each_sample(sparse_type, dtype):
    q, k, v = oracle.random_qkv(2, 2, TOKENS, dtype=dtype)
    mask, *orders = masks.generate("rainfusion", q, k, grid=GRID, text_len=TEXT, sparsity=0.7)
    allowed = oracle.token_mask(mask, (128, 128), TOKENS, TOKENS, *orders)
    assert not torch.equal(*allowed)
    shapes = {"latent_shape_q": list(GRID), "latent_shape_k": torch.tensor(GRID), "txt_len": TEXT}
    settings = {"head_num": 2, "input_layout": "BSND", "inner_precise": 4, "sparsity": 0.7, "precision": "bf16"}
    out = compat.sparse_attention(*bsnd(q, k, v), scale=0.4, sparse_type=sparse_type, **shapes, **settings)
    assert (out.dtype, out.is_contiguous()) == (dtype, True)
    oracle.assert_matches(out.transpose(1, 2), oracle.attention(q, k, v, allowed, 0.4)[0])


@pytest.mark.parametrize("precision", ["mix", "fp8"])
@pytest.mark.parametrize(
    "tokens", [{"latent_shape_q": (2, 8, 16)}, {"video_spans": [{"start": 0, "latent_shape": (2, 8, 16)}]}]
)
def test_their_eight_bits_are_ours(precision, tokens):
    q, k, v = oracle.random_qkv(1, 2, 256, size=64)
    out = compat.sparse_attention(q, k, v, sparse_type="rf_v3", precision=precision, **tokens)
    ours = layers.sparse_attention(q, k, v, grid=(2, 8, 16), method="rainfusion", sparsity=0, precision="8bit")
    assert torch.equal(out, ours)
    assert 0.005 < oracle.error(out, oracle.attention(q, k, v)[0]) < 0.06


@pytest.mark.parametrize("settings", [RF, {**ADA, "txt_len": TEXT}])
def test_text_is_exact_and_padding_never_counts(settings):
    q, k, v = oracle.random_qkv(2, 2, TOKENS)
    real = (torch.arange(TOKENS) >= torch.tensor([[0], [40]]))[:, None, None]
    expected = oracle.attention(q, k, v, real)[0]
    k, v = (x.masked_fill(~real.mT, math.nan) for x in (k, v))
    oracle.assert_matches(compat.sparse_attention(q, k, v, real, **settings), expected)
    out = compat.sparse_attention(q, k, v, real, sparsity=0.8, **settings)
    oracle.assert_matches(out[:, :, :TEXT], expected[:, :, :TEXT])
    assert oracle.error(out, expected) > 0.1


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"method": "dense"}),
        ({**RF, "sparsity": 0.6}, {"method": "rainfusion", "sparsity": 0.6}),
        ({**RF, "sparsity": 0.8}, {"extends": "rainfusion"}),
        (
            {**ADA, "txt_len": TEXT, "sparsity": 0.6, "cdf_threshold": 0.3, "keep_recent": False},
            {"method": "ada_bsa", "sparsity": 0.6, "options": {"cdf_threshold": 0.3, "keep_recent": False}},
        ),
    ],
)
def test_the_manuals_yaml_gives_the_same_result(theirs, ours):
    q, k, v = oracle.random_qkv(2, 2, TOKENS)
    attention = SparseAttention({**ours, "min_tokens": 0})
    attention.set_step(0, 10)
    out = attention(q, k, v, grid=GRID, text_len=TEXT, layer=0)
    assert torch.equal(out, compat.sparse_attention(q, k, v, **theirs))


def test_positional_calls_have_the_order_of_mindiesd_3_1():
    q, k, v = oracle.random_qkv(q_len=TOKENS)
    first = (q, k, v, None, None, False, 2, "BNSD", 0)
    ada, selection = (*first, "ada_bsa", 0, 128, None, None), (False, True, 0.5, 0.6)
    expected = compat.sparse_attention(q, k, v, keep_sink=False, cdf_threshold=0.5, sparsity=0.6, **ADA)
    assert torch.equal(compat.sparse_attention(*ada, None, *selection, "bf16"), expected)
    with pytest.raises(MindsdError, match="video_spans"):  # The order before 3.1.0 is not misread.
        compat.sparse_attention(*ada, False, cdf_threshold=0.5, sparsity=0.6)

    rf, spans = (*first, "rf_v3", 0, 128, None, None), [{"start": TEXT, "latent_shape": GRID}]
    expected = compat.sparse_attention(q, k, v, sparsity=0.6, **RF)
    assert torch.equal(compat.sparse_attention(*rf, spans, True, True, 1.0, 0.6), expected)


def test_video_spans():
    q, k, v = oracle.random_qkv(q_len=TOKENS)
    expected = oracle.attention(q, k, v)[0]

    def run(*clips):
        spans = [{"start": start, "latent_shape": grid} for start, grid in clips]
        return compat.sparse_attention(q, k, v, sparse_type="rf_v2", sparsity=0.8, video_spans=spans)

    assert torch.equal(run((TEXT, GRID)), compat.sparse_attention(q, k, v, sparsity=0.8, **RF))
    out = run((7, (4, 9, 14)), (530, (5, 12, 12)))
    for exact in (slice(0, 7 + 126), slice(511, 530 + 144), slice(1250, None)):  # other tokens, and first frames
        oracle.assert_matches(out[:, :, exact], expected[:, :, exact])
    for sparse in (slice(133, 511), slice(674, 1250)):
        assert oracle.error(out[:, :, sparse], expected[:, :, sparse]) > 0.1


@pytest.mark.parametrize(("q_len", "k_len", "causal"), [(1101, 1101, False), (1101, 1101, True), (300, 1203, False)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sparsity": 0.7, "keep_sink": False},
        {"cdf_threshold": 0.5, "keep_recent": False},
        {"cdf_threshold": 0.4, "sparsity": 0.6, "keep_sink": False, "keep_recent": False},
    ],
)
def test_ada_bsa(q_len, k_len, causal, settings):
    q, k, v = oracle.random_qkv(2, 2, q_len, k_len, kv_heads=1)
    allowed = oracle.token_mask(block_mask(3 * q, k, causal=causal, **settings), (128, 128), q_len, k_len)
    out = compat.sparse_attention(3 * q, k, v, is_causal=causal, **ADA, **settings)
    oracle.assert_matches(out, oracle.attention(3 * q, k, v, allowed.tril() if causal else allowed)[0])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [1, 7, 129])
def test_ada_bsa_on_short_sequences(tokens, causal):
    q, k, v = oracle.random_qkv(q_len=tokens, dtype=torch.bfloat16)
    allowed = torch.ones(tokens, tokens, dtype=torch.bool).tril() if causal else None
    out = compat.sparse_attention(q, k, v, is_causal=causal, sparsity=1.0, **ADA)
    oracle.assert_matches(out, oracle.attention(q, k, v, allowed)[0])


CLIP = {"start": 0, "latent_shape": [2, 8, 8]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparse_type": "rf_v4"}, "sparse_type='rf_v4'.*did you mean"),
        ({"input_layout": "TND"}, "input_layout='TND'"),
        ({"head_num": 3}, "head_num=3, but q has 2"),
        ({"inner_precise": 2}, "inner_precise=2"),
        ({"block_size": 64}, "block_size=64 must be 128"),
        ({"precision": "fp8"}, "cannot honour precision='fp8'"),
        ({**ADA, "precision": "mix"}, "cannot honour precision='mix'"),
        ({**RF, "precision": "int4"}, "precision='int4'"),
        ({"sparsety": 0.5}, "sparsety=0.5 is not an argument"),
        ({"sparsity": 0.5}, "sparse_type=None cannot honour sparsity=0.5"),
        ({"sparse_type": "rf_v2"}, "needs latent_shape_q"),
        ({**RF, "sparsity": 80}, "sparsity=80"),
        ({**RF, "txt_len": 99}, "txt_len=99 make 1269 tokens, but q has 1270"),
        ({**RF, "latent_shape_k": (5, 18, 13)}, r"latent_shape_k=\(5, 18, 13\)"),
        ({**RF, "is_causal": True}, "cannot honour is_causal=True"),
        ({**RF, "keep_sink": False}, "cannot honour keep_sink=False"),
        ({**RF, "keep_recent": False}, "cannot honour keep_recent=False"),
        ({**RF, "cdf_threshold": 0.9}, "cannot honour cdf_threshold=0.9"),
        ({**RF, "attn_mask": torch.ones(TOKENS, TOKENS, dtype=torch.bool)}, "attn_mask.*only key padding"),
        ({**RF, "attn_mask": torch.ones(5, dtype=torch.bool)}, "attn_mask has shape"),
        ({**RF, "video_spans": [CLIP]}, "video_spans cannot honour txt_len=100"),
        ({"sparse_type": "rf_v3", "video_spans": [CLIP, CLIP]}, r"video_spans\[1\]\['start'\]=0.*128 or more"),
        ({"sparse_type": "rf_v3", "video_spans": [{**CLIP, "start": 1200}]}, "ends at token 1328"),
        ({"sparse_type": "rf_v3", "video_spans": [(0, GRID)]}, r"video_spans\[0\]=.*must be"),
        ({**ADA, "video_spans": [CLIP]}, "cannot honour video_spans"),
        ({**ADA, "cdf_threshold": 1.5}, "cdf_threshold=1.5"),
        ({**ADA, "txt_len": TOKENS}, "txt_len=1270 leaves none"),
        ({**ADA, "is_causal": True, "txt_len": 5}, "cannot honour txt_len=5"),
    ],
)
def test_sparse_attention_refuses(settings, message):
    with pytest.raises(MindsdError, match=message):
        compat.sparse_attention(*oracle.random_qkv(q_len=TOKENS), **settings)


@pytest.mark.parametrize("settings", [{**ADA, "is_causal": True}, RF])
def test_lengths_that_differ_are_refused(settings):
    with pytest.raises(MindsdError, match="k has 300"):
        compat.sparse_attention(*oracle.random_qkv(q_len=TOKENS, k_len=300), **settings)


@pytest.mark.parametrize("settings", [{"opt_mode": "fast"}, {"op_type": "x"}, {"dropout_p": 0.1}, {"fused": "no"}])
def test_attention_forward_refuses(settings):
    with pytest.raises(MindsdError, match=f"{next(iter(settings))}="):
        compat.attention_forward(*oracle.random_qkv(), **settings)
