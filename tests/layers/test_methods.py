"""What holds for every method, and the patterns of `rainfusion_v1`, `window` and registered generators."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindsd_kit import MindsdError, SparseAttention, layers, load_config
from mindsd_kit.config.options import OPTION_READERS
from mindsd_kit.layers import masks
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse.methods import table as methods
from tests.support import oracle


def band(q, k, *, grid, block_size, sparsity, halfWidth=0):
    rows, columns = (torch.arange(math.ceil(q.shape[2] / size)) * size for size in block_size)
    return ((rows[:, None] - columns).abs() <= halfWidth * block_size[1])[None, None]


@pytest.fixture(autouse=True, scope="module")
def _registered():
    masks.register("band", band)
    yield
    for table in (methods.METHODS, OPTION_READERS):
        for name in table.keys() - methods.BUILT_IN:
            del table[name]


def allowed_pairs(method, q, k, block_size=(128, 128), **arguments):
    mask, rows, columns = masks.generate(method, q, k, block_size=block_size, **arguments)
    rows, columns = rows.expand(q.shape[:3]), columns.expand(k.shape[:3]).repeat_interleave(q.shape[1] // k.shape[1], 1)
    pairs = [
        oracle.token_mask(mask[b, n], block_size, q.shape[2], k.shape[2], rows[b, n], columns[b, n])
        for b, n in itertools.product(*map(range, q.shape[:2]))
    ]
    return torch.stack(pairs).unflatten(0, q.shape[:2])


@pytest.mark.parametrize("method", ["rainfusion_v1", "window", "ada_bsa", "band"])
@settings(max_examples=15)
@given(
    grid=st.tuples(st.integers(1, 4), st.integers(1, 17), st.integers(1, 17)),
    text_len=st.sampled_from([0, 33]),
    text_position=st.sampled_from(["first", "last"]),
    sparsity=st.sampled_from([0, 0.6, 1]),
)
def test_any_grid(method, grid, text_len, text_position, sparsity):
    q, k, v = oracle.random_qkv(2, 4, math.prod(grid) + text_len, kv_heads=2)
    arguments = {"grid": grid, "text_len": text_len, "text_position": text_position, "sparsity": sparsity}
    allowed = allowed_pairs(method, q, k, **arguments)
    text = slice(0, text_len) if text_position == "first" else slice(math.prod(grid), None)
    assert allowed[..., text].all()
    assert allowed[..., text, :].all()
    assert allowed.any(dim=3).all()
    assert sparsity or method == "band" or allowed.all()
    out = layers.sparse_attention(q, k, v, method=method, **arguments)
    oracle.assert_matches(out, oracle.attention(q, k, v, allowed)[0])


@pytest.mark.parametrize("method", ["rainfusion_v1", "window", "ada_bsa", "band"])
def test_padding_protection_and_batches(method):
    q, k, v = oracle.random_qkv(batch=2, q_len=1300)
    real, protect = torch.rand(2, 1300) < 0.8, torch.rand(2, 1300) < 0.03

    def run(q, k, v, samples=slice(None)):
        flags = {"key_mask": real[samples], "protect": protect[samples]}
        inputs = (x[samples] for x in (q, k, v))
        return layers.sparse_attention(*inputs, method=method, grid=(5, 16, 15), text_len=100, **flags).transpose(1, 2)

    out = run(q, k, v)
    oracle.assert_matches(out[protect], oracle.attention(q, k, v, real[:, None, None])[0].transpose(1, 2)[protect])
    assert torch.equal(run(*(x.masked_fill(~real[:, None, :, None], math.nan) for x in (q, k, v)))[real], out[real])
    assert torch.equal(run(q, k, v, slice(1, 2)), out[1:])


@pytest.mark.parametrize("method", ["auto", "rainfusion", "rainfusion_v1", "window", "ada_bsa"])
@pytest.mark.parametrize("key_scale", [0, 5000])
def test_float16_with_huge_logits_or_all_zero_keys_is_finite(method, key_scale):
    q, k, v = oracle.random_qkv(q_len=1200, dtype=torch.float16)
    assert layers.sparse_attention(q * 5000, k * key_scale, v, grid=(5, 15, 16), method=method).isfinite().all()


@pytest.mark.parametrize("method", ["rainfusion_v1", "window"])
@pytest.mark.parametrize("grid", [(5, 16, 16), (1, 31, 41), (7, 13, 14)])
def test_the_count_is_exact(method, grid):
    q, k, _ = oracle.random_qkv(q_len=math.prod(grid))
    mask, _, _ = masks.generate(method, q, k, grid=grid, sparsity=0.7, protect_first_frame=False)
    assert (mask.sum(dim=3) == 3).all()
    assert method != "window" or mask.diagonal(dim1=2, dim2=3).all()


def test_rainfusion_v1_tells_the_three_kinds_of_head_apart():
    grid = (8, 16, 16)
    frame, row, column = torch.cartesian_prod(*map(torch.arange, grid)).T
    codes = 6 * torch.nn.functional.normalize(torch.randn(256, 64), dim=1)
    q = 2 * torch.stack([codes[row * 16 + column], codes[frame], torch.zeros(2048, 64)])[None]
    arguments = {"grid": grid, "sparsity": 0.75, "protect_first_frame": False}
    temporal, spatial, textural = allowed_pairs("rainfusion_v1", q, q, **arguments)[0]
    assert temporal[(row * 16 + column)[:, None] == row * 16 + column].all()
    assert spatial[frame[:, None] == frame].all()
    assert torch.equal(textural, (row % 4 == column % 4).expand(2048, -1))
    assert temporal.float().mean() == spatial.float().mean() == 0.25


@pytest.mark.parametrize(("grid", "exact"), [((8, 16, 20), True), ((7, 15, 18), False)])
def test_window_is_sliding_tile_attention(grid, exact):
    tile, window = (2, 4, 4), (6, 4, 10)
    q, k, _ = oracle.random_qkv(heads=1, q_len=math.prod(grid))
    expected = True
    for place, side, step, size in zip(
        torch.cartesian_prod(*map(torch.arange, grid)).T, grid, tile, window, strict=True
    ):
        half = math.ceil(size / step) // 2
        centre = (place // step).clamp(half, math.ceil(side / step) - 1 - half)
        expected = expected & ((centre[:, None] - place // step).abs() <= half)
    allowed = allowed_pairs("window", q, k, (32, 32), grid=grid, sparsity=0.8, tile=tile, window=window)[0, 0]
    assert torch.equal(allowed, expected) if exact else allowed[expected].all()
    assert allowed.float().mean() < 0.3


def test_rainfusion_v1_keeps_reference_images():
    q, k, _ = oracle.random_qkv(q_len=2048)
    layout = TokenLayout((Span.of_grid((1, 32, 32)),) * 2)
    mask = methods.plan_blocks("rainfusion_v1", q, k, layout, 0.8, None, 1.0).block_mask
    assert mask[..., 8:].all()
    assert not mask.all()


def test_a_window_from_sparsity_is_a_box_around_the_query():
    q, k, _ = oracle.random_qkv(heads=1, q_len=40 * 80)
    allowed = allowed_pairs("window", q, k, grid=(40, 80), sparsity=0.64)[0, 0].view(40, 80, 40, 80)
    assert allowed[20, 40, 8:32, 16:64].all()
    assert allowed[0, 0, :24, :48].all()
    assert allowed.float().mean() == pytest.approx(9 / 25)


def test_a_registered_generator_is_named_in_yaml(tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text("method: Band\noptions: {halfWidth: 1}\n")
    q, k, v = oracle.random_qkv(q_len=1280)
    allowed = oracle.token_mask((torch.arange(10)[:, None] - torch.arange(10)).abs() <= 1, (128, 128), 1280, 1280)
    oracle.assert_matches(SparseAttention(path)(q, k, v, grid=(32, 40), layer=0), oracle.attention(q, k, v, allowed)[0])
    path.write_text("method: band\noptions: {halfWidht: 1}\n")
    with pytest.raises(MindsdError, match=r"my.yaml:2: .*did you mean 'halfWidth'"):
        load_config(path)


@pytest.mark.parametrize("result", [None, torch.ones(1, 1, 2, 2), torch.ones(1, 1, 3, 2, dtype=torch.bool)])
def test_a_generator_that_returns_a_wrong_mask(result):
    masks.register("wrong", lambda q, k, **_: result)
    with pytest.raises(MindsdError, match="method 'wrong' returned"):
        layers.sparse_attention(*oracle.random_qkv(), grid=(10, 20), method="wrong")


@pytest.mark.parametrize(("name", "fn"), [("rainfusion", band), ("auto", band), ("a b", band), ("ok", 3), ("ok", abs)])
def test_bad_registrations(name, fn):
    with pytest.raises(MindsdError, match=r"name=|fn must"):
        masks.register(name, fn)
