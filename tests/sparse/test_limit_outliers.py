"""Heads in which a few rows or keys carry the error, which no sample of rows would show."""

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
    "sink with more free rows than are exact": lambda: sink(200),
    "sink with far more free rows than are exact": lambda: sink(400),
    "sink under three quarters of the rows": lambda: sink(1000),
    "heavy-tailed queries": lambda: heavy_tailed("q"),
    "heavy-tailed keys": lambda: heavy_tailed("k"),
    "heavy-tailed tokens": lambda: heavy_tailed("qkv"),
}
# Known misses, which docs/error-limit.md describes.
OVER_THE_LIMIT = {("rainfusion", "heavy-tailed tokens", 3)}
MISREPORTED = {
    ("adaptive", "heavy-tailed queries", 1),
    ("adaptive", "heavy-tailed tokens", 0),
    ("rainfusion", "heavy-tailed tokens", 0),
    *(("rainfusion", "heavy-tailed keys", seed) for seed in (0, 1, 3)),
}


def run(q, k, v, preset="balanced", **keys):
    attention = SparseAttention(preset, **keys)
    out = attention(q, k, v, grid=GRID, layer=0)
    return out, F.scaled_dot_product_attention(q, k, v).double(), attention.report()


def assert_holds(out, dense, report, limit=0.1):
    errors = oracle.head_errors(out, dense)
    assert errors.max() <= 1.1 * limit
    for true, reported in ((errors.mean(), report.error), (errors.max(), report.worst_head.error)):
        assert true < limit / 5 or 1 / 1.5 < reported / true < 1.5


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("method", ["adaptive", pytest.param("rainfusion", marks=pytest.mark.full)])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2, 3))])
def test_the_limit_holds_and_the_report_is_near_the_truth(case, method, seed, request):
    torch.manual_seed(seed)
    out, dense, report = run(*CASES[case](), method=method)
    known_miss = pytest.mark.xfail(reason="a handful of rows hold what error is left, and none is drawn")
    if (method, case, seed) in OVER_THE_LIMIT:
        request.applymarker(known_miss)
    assert oracle.head_errors(out, dense).max() <= 0.11
    if (method, case, seed) in MISREPORTED:
        request.applymarker(known_miss)
    assert_holds(out, dense, report)


@pytest.mark.parametrize(("method", "side"), [("adaptive", 2), ("adaptive", 4), ("rainfusion", 2), ("window", 2)])
def test_a_small_moving_subject_is_not_lost_in_a_calm_picture(method, side):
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
