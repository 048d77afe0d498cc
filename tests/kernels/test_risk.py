import itertools
import math

import pytest
import torch

from mindsd_kit import MindsdError
from mindsd_kit.kernels.planning.risk import RISK, Exposure, reference
from tests.support import oracle
from tests.support.planning import INSTRUCTION_SETS, code_fixture, needs_native

code = code_fixture(*INSTRUCTION_SETS)


def random_call(tokens=90, size=8, q_block=32, groups=12, dtype=torch.float32, shared=False):
    q, k, _ = oracle.random_qkv(2, 4, tokens, size=size, kv_heads=2, dtype=dtype)
    means, log_mass = torch.randn(2, 2, groups, size).to(dtype).float(), torch.randn(2, 2, groups)
    log_mass[..., 1::5] = -math.inf
    order = torch.rand(*((1, 1) if shared else (2, 4)), tokens).argsort()
    group_of = torch.randint(-1, groups, (*((1, 1) if shared else (2, 2)), tokens))
    k = k.masked_fill(group_of[..., None] < 0, math.nan)
    cost, offsets = torch.rand(2, 4, math.ceil(tokens / q_block), groups), torch.tensor([0, 1, 7, -1]) % tokens
    return q, k, Exposure(order, q_block, means, log_mass, cost, group_of, offsets)


def risk_of_row(q, k, exposure, scale, sample, head, position):
    token, key_head = exposure.query_order.expand(2, 4, -1)[sample, head, position], head // 2
    row, cost = q[sample, head, token].double() * scale, exposure.cost[sample, head, position // exposure.q_block]
    mass = (exposure.means[sample, key_head].double() @ row + exposure.log_mass[sample, key_head]).exp()
    near = 0
    for neighbour in (token + exposure.offsets) % q.shape[2]:
        if (group := exposure.groups.expand(2, 2, -1)[sample, key_head, neighbour]) >= 0:
            own = (k[sample, key_head, neighbour].double() @ row).exp()
            near += own / (own + mass.sum()) * cost[group]
    return float((mass / mass.sum() * cost).square().sum() + near**2)


def test_against_float64(code):
    for pick, dtype in code.cases(6, interpreted=2):
        tokens, size = pick.randint(1, 100 if code.is_interpreted else 300), pick.choice([3, 40, 72])
        sizes = tokens, size, pick.choice([30, 64, 200]), pick.choice([1, 13, 200])
        call = *random_call(*sizes, dtype, shared=pick.random() < 0.5), 2 * size**-0.5
        got = code(RISK, *call)
        for at in itertools.product(range(2), range(4), {0, tokens // 2, tokens - 1}):
            assert got[at] == pytest.approx(risk_of_row(*call, *at), rel=code.tolerance(1e-4, 2e-2))


def test_a_query_that_is_not_finite_has_no_finite_risk(code):
    q, k, exposure = random_call(tokens=20, shared=True)
    q[0, 1, exposure.query_order[0, 0, 7], 3] = math.nan
    assert (~code(RISK, q, k, exposure, 0.3).isfinite()).nonzero().tolist() == [[0, 1, 7]]


def test_the_reference_reads_rows_in_slices_and_never_from_the_device(monkeypatch):
    call = random_call()
    whole = reference.risk(*call, 0.3)
    monkeypatch.setattr(reference, "elements_at_once", lambda device: 100)
    torch.testing.assert_close(reference.risk(*call, 0.3), whole)
    assert RISK(*(x.to("meta") for x in call), 0.3).shape == whole.shape


@needs_native
@pytest.mark.parametrize("field", ["query_order", "offsets"])
def test_what_is_out_of_range_is_refused(field):
    q, k, exposure = random_call()
    with pytest.raises(MindsdError):
        RISK(q, k, exposure._replace(**{field: getattr(exposure, field) + 1}), 0.3)
