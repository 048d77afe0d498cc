"""Heads in which a few rows or keys carry the error, which no sample of rows would show."""

import functools
import json
import math

import pytest
import torch
import torch.nn.functional as F

from mindsd_kit import SparseAttention, layers
from mindsd_kit.sparse.report import NOT_FINITE
from tests.support import oracle

GRID, TOKENS, HEADS, SIZE = (4, 32, 32), 4096, 2, 64


def smooth(noise):
    field = F.interpolate(torch.randn(HEADS, SIZE, 2, 4, 4), size=GRID, mode="trilinear").flatten(2).mT[None]
    field /= field.std()
    return [field + noise * torch.randn_like(field) for _ in range(2)]


def calm_scene():
    return *smooth(0.3), smooth(0.5)[0]


def sink(free_rows=8):
    """Most rows rest on one key of small value. The others each look at one token."""
    q, k, v = torch.randn(3, 1, HEADS, TOKENS, SIZE)
    k[..., 0], k[:, :, 0], q[..., 0] = 0, 0, 8
    k[:, :, 0, 0] = 16
    q[:, :, torch.randperm(TOKENS)[:free_rows]] = 1.5 * k[:, :, torch.randint(1, TOKENS, (free_rows,))]
    v[:, :, 0] *= 0.05
    return q, k, v


def heavy_tailed(which):
    return [
        x * torch.randn(1, HEADS, TOKENS, 1).mul(0.6 * (name in which)).exp()
        for name, x in zip("qkv", calm_scene(), strict=True)
    ]


CASES = {
    "sink": sink,
    **{f"sink with {rows} free rows": functools.partial(sink, rows) for rows in (55, 100, 140, 400, 1000)},
    "heavy-tailed queries": lambda: heavy_tailed("q"),
    "heavy-tailed keys": lambda: heavy_tailed("k"),
    "heavy-tailed tokens": lambda: heavy_tailed("qkv"),
}
QUICK = ("sink with 100 free rows", "heavy-tailed keys", "heavy-tailed tokens")


@functools.lru_cache(maxsize=len(QUICK))
def drawn(case, seed):
    torch.manual_seed(seed)
    qkv = CASES[case]()
    return qkv, F.scaled_dot_product_attention(*qkv).double()


def every_case(seeds):
    cases = [(case, seed) for seed in range(seeds) for case in CASES]
    quick = [(case, 0) for case in QUICK]
    params = [pytest.param(*each, marks=() if each in quick else pytest.mark.full) for each in cases]
    return pytest.mark.parametrize(("case", "seed"), params)


def run(q, k, v, preset="balanced", **keys):
    attention = SparseAttention(preset, **keys)
    out = attention(q, k, v, grid=GRID, layer=0)
    return out, F.scaled_dot_product_attention(q, k, v).double(), attention.report()


def assert_holds(out, dense, report, limit=0.1):
    errors = oracle.head_errors(out, dense)
    assert errors.max() <= 1.1 * limit
    for true, reported in ((errors.mean(), report.error), (errors.max(), report.worst_head.error)):
        assert true < limit / 5 or 1 / 1.5 < reported / true < 1.5


@every_case(seeds=4)
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_the_limit_holds_and_the_report_is_near_the_truth(case, seed):
    qkv, dense = drawn(case, seed)
    for method in ("adaptive", "rainfusion"):
        attention = SparseAttention("balanced", method=method)
        assert_holds(attention(*qkv, grid=GRID, layer=0), dense, attention.report())


@every_case(seeds=2)
def test_the_limit_holds_on_the_plan_of_an_unlike_guidance_branch(case, seed):
    qkv, dense = drawn(case, seed)
    attention = SparseAttention("balanced", dense_first_steps=0, method="adaptive", options={"reuse_steps": 4})
    attention.set_step(0, 50)
    torch.manual_seed(100 + seed)
    attention(*calm_scene(), grid=GRID, layer=0)
    assert oracle.head_errors(attention(*qkv, grid=GRID, layer=0), dense).max() <= 0.11
    assert attention._engine.activity["sparse", "adaptive", 0.8, 0.1, False] == 1


@pytest.mark.parametrize("dense_first_steps", [0, 1])
def test_8_bit_rounding_is_inside_the_limit_of_sparse_and_dense_calls(dense_first_steps):
    torch.manual_seed(0)
    q, k, v = oracle.clustered_qkv(tokens=512, spread=0.5)
    k[:, 1, ::100] *= 20  # These take all the range of INT8.
    real, errors = torch.arange(512)[None] < 490, {}
    dense = oracle.attention(q, k, v, real[:, None, None])[0]
    keys = {"precision": "8bit", "backend": "reference", "min_tokens": 0, "dense_first_steps": dense_first_steps}
    for limit in (None, 0.01):
        attention = SparseAttention(
            {**keys, "sparsity": 0, "max_error": 0.9, "rules": [{"layers": 0, "max_error": limit}]}
        )
        attention.set_step(0, 4)
        out = attention(q, k, v, grid=(16, 32), layer=0, key_mask=real)
        errors[limit] = oracle.head_errors(out[:, :, :490], dense[:, :, :490]).max()
        assert attention.report().sparse_calls == 1 - dense_first_steps
    assert errors[0.01] <= 1.1 * 0.01 < errors[None] / 2


@pytest.mark.parametrize(("method", "side"), [("adaptive", 2), ("adaptive", 4), ("rainfusion", 2), ("window", 2)])
def test_a_small_moving_subject_is_not_lost_in_a_calm_scene(method, side):
    torch.manual_seed(0)
    q, k, v = calm_scene()
    subject = torch.zeros(GRID, dtype=torch.bool)
    for frame in range(4):
        subject[frame, 10 : 10 + side, 4 + 5 * frame : 4 + side + 5 * frame] = True
    subject, texture = subject.flatten(), 1.2 * torch.randn(1, HEADS, side**2, SIZE).repeat(1, 1, 4, 1)
    q[:, :, subject], k[:, :, subject] = (texture + 0.2 * torch.randn_like(texture) for _ in range(2))
    v[:, :, subject] = torch.randn_like(texture)
    out, dense, report = run(q, k, v, method=method)
    assert_holds(out, dense, report)
    assert oracle.error(out[:, :, subject], dense[:, :, subject]) < 0.1


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_the_scale_of_the_values_does_not_matter(unit):
    torch.manual_seed(0)
    q, k, v = heavy_tailed("q")
    assert_holds(*run(q, k, v * unit, max_error=0.03), limit=0.03)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("junk", [math.nan, math.inf])
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_what_is_not_finite_is_reported(which, junk):
    torch.manual_seed(0)
    qkv = oracle.clustered_qkv()
    qkv[which][0, 1, 1234, 5] = junk
    attention = SparseAttention()
    out, report = attention(*qkv, grid=(32, 64), layer=0), attention.report()
    assert out[:, 0].isfinite().all()
    assert math.isnan(report.error)
    assert report.worst_head.head == 1
    assert NOT_FINITE in report.notes
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["error"] is None


def test_the_tensor_api_gets_the_exact_rows_with_and_without_gradients():
    torch.manual_seed(0)
    q, k, v = (x[:, :1] for x in sink())
    plain = layers.sparse_attention(q, k, v, grid=GRID, max_error=0.1)
    out = layers.sparse_attention(q, k, v.requires_grad_(), grid=GRID, max_error=0.1)
    torch.testing.assert_close(out, plain, rtol=1e-4, atol=1e-4)
    dense = F.scaled_dot_product_attention(q, k, v)
    assert oracle.error(plain, dense.detach().double()) < 0.05
    ours, right = (torch.autograd.grad(x.square().sum(), v)[0][:, :, 1:] for x in (out, dense))
    assert oracle.error(ours, right.double()) < 0.05
