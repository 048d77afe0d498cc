import itertools
import math

import pytest
import torch

from mindsd_kit.kernels.attention.execute import empty_output
from mindsd_kit.kernels.planning.check import CHECK
from mindsd_kit.kernels.planning.check.sample import rank_bounds, row_counts, row_weights
from mindsd_kit.plan import BlockPlan
from tests.support import oracle
from tests.support.planning import INSTRUCTION_SETS, code_fixture

CPU, LIMIT = torch.device("cpu"), 0.1

code = code_fixture(*INSTRUCTION_SETS)


def verdict_of(out, exact, tokens):
    """For one head's real rows by rank, row by row in float64: how many must be exact, the error left, the leeway."""
    errors, before, after = (x.square().sum(dim=1).tolist() for x in (out - exact, out, exact))
    bounds = rank_bounds(tokens, CPU).tolist()
    rows = [(rank, min(end, len(out)) - rank) for end, rank in itertools.pairwise(bounds) if rank < len(out)]
    norm = sum(before) + sum(weight * (after[rank] - before[rank]) for rank, weight in rows)
    unseen = sum((weight - 1) * errors[rank] / norm for rank, weight in rows)
    count = total = variance = 0
    for rank, weight in rows:
        error = errors[rank] / norm
        total, variance = total + weight * error, variance + weight * (weight - 1) * error**2
        worst = (3 if weight * error > 0.3 * unseen else 6) * LIMIT
        if total + 2 * math.sqrt(variance) > LIMIT**2 or error * len(out) > worst**2:
            reach = math.ceil(1.25 * (rank + 1) + min(0.75 * (rank + 1), tokens // 32))
            count = max(count, min(16 * (rank + 1) if error * len(out) > 2 else reach, len(out)))
    left = sum((weight - 1) * errors[rank] / norm for rank, weight in rows if rank >= count)
    return count, math.sqrt(left), LIMIT**2 / max(unseen, LIMIT**2)


def test_against_float64_at_any_scale_of_the_values(code, monkeypatch):
    """Each first head is nearly right. One second head is wrong in its first rows, and the other throughout."""
    if code.backend == "triton":
        monkeypatch.setattr("mindsd_kit.kernels.planning.check.triton._SHORTEST_RUN", 128)
    for pick, dtype in code.cases(6, interpreted=2):
        if code.backend == "npu" and dtype == torch.float32:
            continue
        tokens, size = (
            pick.randint(130, 150 if code.is_interpreted else 500),
            pick.choice([64, 128] if code.backend == "npu" else [3, 40]),
        )
        q, k, v = oracle.random_qkv(2, 2, tokens, size=size, kv_heads=1, dtype=dtype)
        q = q.transpose(1, 2).contiguous().transpose(1, 2) if pick.random() < 0.5 else q
        v = (v if code.backend == "npu" else v[..., :2]) * (1 if dtype == torch.float16 else 1e-25)
        order, lengths = torch.rand(2, 1, tokens).argsort(), torch.tensor([tokens, pick.randint(90, 120)])
        real = order.argsort() < lengths[:, None, None]
        ranked = (torch.rand(2, 2, tokens) + ~real).argsort()
        exact = oracle.attention(q, k, v, real[:, :, None], 0.2)[0]
        is_wrong = ranked.argsort() < torch.tensor([[0, 45], [0, tokens]])[..., None]
        noise = torch.randn_like(exact).sign() * exact.square().mean(dim=(2, 3), keepdim=True).sqrt()
        out = empty_output(q, v).copy_(
            exact + noise * (0.04 + is_wrong[..., None] + (ranked.argsort() == 5)[..., None] * is_wrong[..., None])
        )

        q, k, v, got = code.send(*(x.clone().masked_fill_(~real[..., None], math.nan) for x in (q, k, v, out)))
        plan = BlockPlan(real[..., :1, None], (tokens, tokens), None, order, lengths)
        verdict, risky = code(CHECK, q, k, v, got, ranked, plan, 0.2, LIMIT), row_counts(tokens)[0]
        assert (verdict.added_rows > 0).tolist() == [[False, True], [False, True]]
        for at in itertools.product(range(2), range(2)):
            was, now, right = (x[at][ranked[at][: lengths[at[0]]]].double() for x in (out, got.cpu(), exact))
            count, error, leeway = verdict_of(was, right, tokens)
            assert verdict.added_rows[at] == max(count - risky, 0)
            assert [verdict.error[at], verdict.leeway[at]] == pytest.approx([error, leeway], rel=0.03)
            is_exact = (now - right).norm(dim=1) <= 4 * oracle.TOLERANCE[dtype] * right.norm(dim=1).max()
            assert is_exact[: max(count, risky)].all()
            assert (is_exact | (now == was).all(dim=1)).all()
            assert oracle.error(now, right) < LIMIT


@pytest.mark.parametrize("tokens", [1, 2, 50, 90, 4096, 32_760])
def test_the_exact_rows_are_distinct_and_stand_for_every_real_row_once(tokens):
    ranks, lengths = rank_bounds(tokens, CPU)[1:], torch.tensor([tokens, tokens // 3, 0])
    assert (len(ranks), ranks[0] < tokens, ranks[-1]) == (sum(row_counts(tokens)), True, 0)
    assert (ranks.diff() < 0).all()
    weights = row_weights(lengths, tokens, CPU)[:, 0]
    assert weights.sum(dim=1).tolist() == lengths.tolist()
    assert torch.equal(weights > 0, ranks < lengths[:, None])
