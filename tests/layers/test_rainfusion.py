"""RainFusion 2.0, including each fault of MindIE-SD's rf_v2 that it must not share."""

import functools
import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindsd_kit import MindsdError, layers
from mindsd_kit.layers import masks
from tests.support import oracle

rainfusion = functools.partial(layers.sparse_attention, method="rainfusion")


def allowed_pairs(q, k, block_size=(128, 128), **arguments):
    mask, *orders = masks.generate("rainfusion", q, k, block_size=block_size, **arguments)
    return oracle.token_mask(mask, block_size, q.shape[2], k.shape[2], *orders)


def rainfusion_by_the_book(q, k, grid, text_len, sparsity, block_size):
    """The pairs that one head attends, with text first, in plain Python."""
    cells = list(itertools.product(*map(range, grid)))
    by_window = sorted(range(len(cells)), key=lambda i: (cells[i][0], cells[i][1] // 8, cells[i][2] // 8))
    first_frame = [text_len + i for i in by_window if grid[0] > 1 and cells[i][0] == 0]
    protected = first_frame + list(range(text_len))
    order = [text_len + i for i in by_window if text_len + i not in first_frame] + protected
    q_blocks, k_blocks = ([order[i : i + size] for i in range(0, len(order), size)] for size in block_size)
    free = [block for block in k_blocks if not set(block) & set(protected)]
    keep = max(1, math.ceil((1 - Fraction(str(sparsity))) * len(free)))

    allowed = torch.ones(len(order), len(order), dtype=torch.bool)
    for rows in q_blocks:
        if not set(rows) & set(protected):
            ranked = sorted(free, key=lambda block: -float(q[rows].double().mean(0) @ k[block].double().mean(0)))
            for block in ranked[keep:]:
                allowed[torch.tensor(rows)[:, None], block] = False
    return allowed


@given(
    grid=st.tuples(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19)),
    text_len=st.sampled_from([0, 1, 37]),
    sparsity=st.sampled_from([0, 0.3, 0.7, 0.8, 1]),
    block_size=st.sampled_from([(32, 32), (64, 16), (24, 40)]),
)
def test_selection_follows_the_method_on_any_grid(grid, text_len, sparsity, block_size):
    torch.manual_seed(0)
    q, k, _ = oracle.random_qkv(heads=1, q_len=math.prod(grid) + text_len)
    allowed = allowed_pairs(q, k, block_size, grid=grid, text_len=text_len, sparsity=sparsity)
    assert torch.equal(allowed[0, 0], rainfusion_by_the_book(q[0, 0], k[0, 0], grid, text_len, sparsity, block_size))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("text_position", ["first", "last"])
@pytest.mark.parametrize("grid", [(12, 7, 7), (1, 27, 29), (3, 3, 100), (30, 26)])
def test_output_is_attention_under_the_selection(backend, text_position, grid):
    q, k, v = oracle.random_qkv(2, 4, math.prod(grid) + 50, kv_heads=2)
    arguments = {"grid": grid, "text_len": 50, "text_position": text_position, "sparsity": 0.7}
    allowed = allowed_pairs(q, k, **arguments)
    out = rainfusion(*(x.transpose(1, 2) for x in (q, k, v)), **arguments, layout="BSND", backend=backend)
    assert not allowed.all()
    oracle.assert_matches(out.transpose(1, 2), oracle.attention(q, k, v, allowed)[0])


def test_each_sample_has_its_own_selection():
    q, k, v = oracle.random_qkv(batch=3, q_len=1024)
    together = rainfusion(q, k, v, grid=(32, 32))
    for i in range(3):
        assert torch.equal(together[i], rainfusion(q[i, None], k[i, None], v[i, None], grid=(32, 32))[0])


@pytest.mark.parametrize(("text_position", "text"), [("first", slice(0, 100)), ("last", slice(1728, None))])
def test_text_that_straddles_blocks_is_all_protected(text_position, text):
    q, k, _ = oracle.random_qkv(q_len=1828)
    allowed = allowed_pairs(
        q, k, grid=(3, 24, 24), text_len=100, text_position=text_position, sparsity=1, protect_first_frame=False
    )
    assert allowed[..., text, :].all()
    assert allowed[..., text].all()
    assert allowed.float().mean() < 0.3


def test_first_frame_is_protected_in_a_video_but_not_in_an_image():
    q, k, _ = oracle.random_qkv(q_len=1280)
    video = allowed_pairs(q, k, grid=(5, 16, 16), sparsity=0.9)
    assert video[..., :256, :].all()
    assert video[..., :256].all()
    assert allowed_pairs(q, k, grid=(1, 32, 40), sparsity=0.9).float().mean() == pytest.approx(0.1)


def test_first_frame_is_in_window_order_on_ragged_grids():
    q, k, _ = oracle.random_qkv(q_len=2 * 10 * 12)
    _, order, _ = masks.generate("rainfusion", q, k, grid=(2, 10, 12), sparsity=0.5)
    assert order[120:184].tolist() == [row * 12 + column for row in range(8) for column in range(8)]


def test_window_option():
    q, k, _ = oracle.random_qkv(q_len=16)
    options = {"window": (2, 1, 2), "protect_first_frame": False}
    _, order, _ = masks.generate("rainfusion", q, k, grid=(2, 2, 4), sparsity=0, **options)
    assert order[:8].tolist() == [0, 1, 8, 9, 2, 3, 10, 11]


@pytest.mark.parametrize(("sparsity", "kept"), [(0.7, 3), (1 - 0.3, 3), (0.71, 3), (0.69, 4), (1, 1), (0, 10)])
def test_the_count_is_exact_even_when_all_scores_tie(sparsity, kept):
    q = torch.zeros(1, 2, 1280, 8)
    mask, _, _ = masks.generate("rainfusion", q, q, grid=(32, 40), sparsity=sparsity)
    assert (mask.sum(dim=3) == kept).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_are_scored_in_float32(dtype):
    q, k, _ = (x * 3000 for x in oracle.random_qkv(q_len=2048, dtype=dtype))
    with torch.autocast("cpu"):
        allowed = allowed_pairs(q, k, grid=(32, 64), sparsity=0.5)
    assert torch.equal(allowed, allowed_pairs(q.float(), k.float(), grid=(32, 64), sparsity=0.5))


def test_a_negative_scale_turns_the_ranking_round():
    q, k, v = oracle.random_qkv(q_len=1024)
    flipped = rainfusion(-q, k, v, grid=(32, 32), scale=-0.25)
    assert torch.equal(flipped, rainfusion(q, k, v, grid=(32, 32)))


def test_protected_tokens_are_exact():
    q, k, v = oracle.random_qkv(batch=2, q_len=1024)
    protect = torch.rand(2, 1024) < 0.05
    out = rainfusion(q, k, v, grid=(32, 32), protect=protect).transpose(1, 2)
    dense = oracle.attention(q, k, v)[0].transpose(1, 2)
    oracle.assert_matches(out[protect], dense[protect])
    assert oracle.error(out[~protect], dense[~protect]) > 0.1


@pytest.mark.parametrize("method", ["rainfusion", "dense"])
def test_padding_anywhere(method):
    q, k, v = oracle.random_qkv(batch=3, q_len=1000)
    real = torch.rand(3, 1000) < torch.tensor([[0.6], [1], [0]])
    arguments = {"grid": (4, 15, 15), "text_len": 100, "key_mask": real, "method": method}
    exact = rainfusion(q, k, v, sparsity=0, **arguments)
    oracle.assert_matches(exact, oracle.attention(q, k, v, real[:, None, None])[0])

    before = rainfusion(q, k, v, **arguments).transpose(1, 2)
    junk = (x.masked_fill(~real[:, None, :, None], math.nan) for x in (q, k, v))
    assert torch.equal(rainfusion(*junk, **arguments).transpose(1, 2)[real], before[real])


def test_cached_orders_work_in_and_out_of_inference_mode():
    q, k, v = oracle.random_qkv(q_len=11 * 31)
    with torch.inference_mode():
        expected = rainfusion(q, k, v, grid=(11, 31))
    out = rainfusion(q.requires_grad_(), k, v, grid=(11, 31))
    out.sum().backward()
    assert torch.equal(out, expected)
    assert q.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (10, 21)}, "make 210 tokens, but q has 200"),
        ({"grid": (200,)}, "grid="),
        ({"grid": (-10, -20)}, "positive"),
        ({"sparsity": 80}, "sparsity=80.*0.8"),
        ({"sparsity": math.nan}, "sparsity=nan"),
        ({"method": "rainfusoin"}, "did you mean 'rainfusion'"),
        ({"options": {"windw": 3}}, "did you mean 'window'"),
        ({"options": {"window": (0, 8)}}, "options.window"),
        ({"text_len": -1}, "text_len=-1"),
        ({"text_position": "middle"}, "text_position='middle'"),
        ({"key_mask": torch.ones(1, 200)}, "torch.bool"),
        ({"protect": torch.ones(1, 199, dtype=torch.bool)}, "protect has shape"),
        ({"max_error": 10}, "max_error=10"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(MindsdError, match=message):
        rainfusion(*oracle.random_qkv(), **{"grid": (10, 20), **change})


@pytest.mark.parametrize("argument", ["attn_mask", "is_causal", "latent_shape_k"])
def test_arguments_that_rf_v2_ignores_are_not_accepted(argument):
    with pytest.raises(TypeError, match=argument):
        rainfusion(*oracle.random_qkv(), grid=(10, 20), **{argument: True})
