import math

import torch

from mindsd_kit.kernels.planning.check import CHECK
from mindsd_kit.plan import BlockPlan
from tests.support import oracle
from tests.support.planning import INSTRUCTION_SETS, code_fixture

code = code_fixture(*INSTRUCTION_SETS)


def test_against_float64_at_any_scale_of_the_values(code, monkeypatch):
    if code.backend == "triton":
        monkeypatch.setattr("mindsd_kit.kernels.planning.check.triton._SHORTEST_RUN", 128)
    for pick, dtype in code.cases(9, interpreted=2):
        tokens, rows = pick.randint(130, 300), pick.choice([1, 70])
        q, k, v = oracle.random_qkv(2, 2, tokens, size=pick.choice([3, 40]), kv_heads=1, dtype=dtype)
        v = v[..., :2] * (1 if dtype == torch.float16 else 1e-25)
        order, lengths = torch.rand(2, 1, tokens).argsort(), torch.tensor([tokens, pick.randint(2, 100)])
        real = order.argsort() < lengths[:, None, None]
        exact = oracle.attention(q, k, v, real[:, :, None], 0.4)[0]
        out = (exact * (1 + 0.3 * torch.randn_like(exact))).to(dtype)
        drawn = torch.rand(2, 2, tokens).argsort()[..., :rows]
        weights = torch.rand(2, 2, rows).mul(5).clamp(min=1) * real.expand(-1, 2, -1).gather(2, drawn)
        errors, norms = (x.square().sum(dim=3).gather(2, drawn) for x in (out - exact, exact))
        expected = ((errors * (weights - 1).relu()).sum(dim=2) / (norms * weights).sum(dim=2)).nan_to_num().sqrt()
        is_written = torch.zeros(2, 2, tokens, dtype=torch.bool).scatter(2, drawn, weights > 0)

        inputs = code.send(*(x.masked_fill(~real[..., None], math.nan) for x in (q, k, v, out)))
        before = inputs[3].cpu().clone()
        plan = BlockPlan(real[..., :1, None], (tokens, tokens), None, order, lengths)
        got = code(CHECK, *inputs, drawn, weights, plan, 0.4)
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=2 * oracle.TOLERANCE[dtype])
        after = inputs[3].cpu()
        torch.testing.assert_close(after[~is_written], before[~is_written], rtol=0, atol=0, equal_nan=True)
        assert (after - exact)[is_written].abs().le(4 * oracle.TOLERANCE[dtype] * v.abs().max()).all()
