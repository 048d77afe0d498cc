"""The error limit's arithmetic, against its definitions in float64."""

import itertools
import math
import statistics

import pytest
import torch

from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse.methods.table import plan_blocks
from mindsd_kit.sparse.planning.error_limit import error_bound
from mindsd_kit.sparse.planning.exact_rows import choose_rows, row_counts
from mindsd_kit.sparse.planning.ladder import LEVELS, Ladder
from tests.support import oracle


def bound_of(outputs, weights, tokens, remaining, level, usual, first_late):
    """For one head's `[rows, levels, D]`: the mean with its three margins, the tail, and the margin for lost rows."""
    exact = outputs[:, -1]
    norm = float(exact.square().sum(dim=1) @ weights / weights.sum())
    errors = (outputs - exact[:, None]).square().sum(dim=2).T / norm
    parts = (errors * (weights - 1).relu() / tokens).tolist()
    standard_error = statistics.pstdev(parts[level]) * math.sqrt(len(weights))
    unseen = remaining * max(parts[0])
    mended = max(before - now for before, now in zip(parts[first_late - 1], parts[level], strict=True))
    tail = sum(part * error**2 for part, error in zip(parts[level], errors[level].tolist(), strict=True)) ** (1 / 3)
    lost = max((part for part, error in zip(parts[usual], errors[usual], strict=True) if error > 1), default=0)
    margins = 2 * standard_error + 0.3 * unseen + 2 * mended * (level >= first_late)
    return sum(parts[level]) + margins, tail / 1.45**2, 2 * lost


@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
def test_the_bound_is_the_estimate_with_its_margins_or_the_tail(unit):
    torch.manual_seed(0)
    sizes, lengths = torch.tensor([0.3, 0.2, 0.1, 0])[:, None], torch.tensor([2000, 1500])
    exact, noise = torch.randn(2, 2, 40, 1, 6), torch.randn(2, 2, 40, 4, 6) * sizes
    weights, remaining = torch.rand(2, 2, 40) * 100 + 1, torch.tensor([1, 0.4, 0.2, 0]).expand(2, 2, 4)
    noise[:, 1, 5] *= 30  # The second head has a rare, bad row.
    weights[:, 1, 5], weights[..., 0], weights[..., 1] = 2, 0, 1
    outputs = (exact + noise) * unit
    with_junk = outputs.where(weights[..., None, None] > 0, math.nan)
    got = error_bound(with_junk, weights, lengths[:, None, None], remaining, 1, 2)
    for sample, head, level in itertools.product(range(2), range(2), range(3)):
        own = outputs[sample, head].double(), weights[sample, head].double(), lengths[sample]
        mean, tail, lost = bound_of(*own, float(remaining[sample, head, level]), level, 1, 2)
        assert (tail > mean) == (lost > 0) == (head == 1)
        assert got[sample, head, level] == pytest.approx(max(mean, tail) + lost, rel=1e-4)


def test_the_riskiest_rows_are_taken_and_the_weighted_sample_is_unbiased():
    torch.manual_seed(0)
    scores, real = torch.randn(400, 1000).mul(1.5).exp(), torch.arange(1000) < 900
    scores[:, 7] = math.inf
    positions, weights = choose_rows(scores * real, real)
    risky, drawn = row_counts(1000)
    assert positions.shape[1] == risky + drawn
    assert positions.max() < 900
    assert (positions.sort().values.diff() > 0).all()
    assert torch.equal(positions[:, :risky], scores[:, :900].topk(risky).indices)
    assert (weights[:, :risky] == 1).all()
    for values in (torch.ones_like(scores), scores.clamp(max=50) * torch.rand_like(scores)):
        estimates = (values.gather(1, positions) * weights).sum(dim=1) / values[:, :900].sum(dim=1)
        assert float(estimates.mean()) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("tokens", "real"), [(1, 1), (50, 50), (300, 0), (300, 10), (300, 70)])
def test_few_real_rows_are_all_exact(tokens, real):
    is_real = torch.arange(tokens) < real
    positions, weights = choose_rows(torch.rand(1, tokens) * is_real, is_real)
    assert len(set(positions[0].tolist())) == positions.shape[1]
    assert sorted(positions[weights > 0].tolist()) == list(range(real))
    assert weights.max() <= 1


def test_the_ladder_admits_the_share_at_which_the_bound_meets_the_limit_for_good():
    priority = torch.randperm(1000).float().view(1, 10, 100).expand(4, -1, -1)
    ladder = Ladder(priority, priority < 800, 0.2)
    shares = [(5 ** (level / (LEVELS - 1)) - 1) / 4 for level in range(LEVELS)]
    bound = torch.zeros(4, LEVELS)
    bound[1, :5] = torch.tensor([9, 0.5, 8, 4, 0])  # Its early dip does not count.
    bound[2], bound[3, 0] = math.nan, 0.9
    admitted = ((priority < 800) & (priority >= ladder.first_within(1, bound)[..., None])).sum(dim=(1, 2))
    assert admitted.tolist() == [0, math.ceil(800 * (shares[3] + 0.75 * (shares[4] - shares[3]))), 800, 0]
    assert [ladder.level_of(share) for share in (shares[3] + 0.01, shares[4] - 0.01, 0.999)] == [4, 4, LEVELS - 1]
    assert ladder.threshold(torch.tensor([0.96, 0.98]).expand(4, -1))[0].tolist() == [32, -math.inf]
    remaining = ladder.remaining(torch.tensor([math.inf, 400, -math.inf]).expand(4, -1))[0]
    assert remaining.tolist() == pytest.approx([1, sum(range(400)) / sum(range(800)), 0])


def test_a_summary_gains_a_quarter_of_its_logits_variance_up_to_a_half():
    torch.manual_seed(0)
    q, k, v = oracle.random_qkv(heads=1, q_len=512)  # The metric's draws then meet each query once.
    k *= torch.linspace(0.1, 3, 512)[:, None]
    plan = plan_blocks("adaptive", q, k, TokenLayout((Span.of_grid((8, 8, 8)),)), 0.5, {"order": "window"}, 0.2, v=v)
    logits = (0.2 * q[0, 0].double() @ k[0, 0, plan.key_order[0, 0]].double().T).unflatten(1, (-1, plan.summary_size))
    expected = (logits.var(dim=2, correction=0).mean(dim=0) / 4).clamp(max=0.5)
    assert expected.min() < 0.1 < 0.5 == expected.max()
    torch.testing.assert_close(plan.summary_gain[0, 0].double(), expected, rtol=1e-4, atol=0)


def test_a_query_block_is_emphasised_by_the_variance_of_its_queries():
    torch.manual_seed(0)
    q, k, v = oracle.random_qkv(heads=1, q_len=512)
    q *= torch.linspace(0.01, 3, 512)[:, None]
    layout = TokenLayout((Span.of_grid((8, 8, 8)),))
    plan = plan_blocks("adaptive", q, k, layout, 0.5, {"order": "window"}, 0.2, (64, 32), v=v, max_error=0.1)
    variances = q[0, 0].double().unflatten(0, (8, 64)).var(dim=1).sum(dim=1)
    expected = (variances / variances.max()).clamp(min=0.02)
    torch.testing.assert_close(plan.budget.emphasis.flatten().double(), expected, rtol=1e-4, atol=0)


def test_outlying_keys_fill_a_few_blocks_that_all_queries_keep():
    torch.manual_seed(0)
    q, k, v = oracle.clustered_qkv(heads=2, spread=0.3)
    outliers = torch.randperm(2048)[:64]
    k[0, 1, outliers] = torch.randn(64, k.shape[3]) * k.std() * 8
    layout = TokenLayout((Span.of_grid((1, 32, 64)),))
    limited, plain = (
        plan_blocks("adaptive", q, k, layout, 0.9, None, 0.125, (64, 32), v=v, max_error=limit) for limit in (0.1, None)
    )
    blocks, scattered = ((plan.key_order[0, 1].argsort()[outliers] // 32).unique() for plan in (limited, plain))
    assert len(blocks) <= 6 < len(scattered)
    assert limited.block_mask[0, 1][:, blocks].all()
    assert torch.equal(limited.key_order[0, 0], plain.key_order[0, 0])  # a head without outliers
