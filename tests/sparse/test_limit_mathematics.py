"""The error limit's arithmetic, against its definitions in float64."""

import math
import statistics

import pytest
import torch

from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse.methods.table import plan_blocks
from mindsd_kit.sparse.planning.error_limit import error_bound
from mindsd_kit.sparse.planning.ladder import LEVELS, Ladder
from tests.support import oracle


@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
def test_the_bound_is_the_mean_without_its_two_worst_rows_and_six_standard_errors(unit):
    torch.manual_seed(0)
    exact, noise = torch.randn(2, 40, 1, 6), torch.randn(2, 40, 3, 6) * torch.tensor([0.3, 0.1, 0])[:, None]
    noise[1, 5] *= 30
    got = error_bound((exact + noise) * unit)
    for head in range(2):
        for level in range(3):
            errors = noise[head, :, level].double().square().sum(dim=1) / exact[head].square().sum(dim=2).mean()
            errors = errors.clamp(max=sorted(errors)[-3]).tolist()
            expected = statistics.fmean(errors) + 6 * statistics.pstdev(errors) / math.sqrt(40)
            assert got[head, level] == pytest.approx(expected, rel=1e-4)


def test_the_ladder_admits_the_share_at_which_the_bound_meets_the_limit_for_good():
    priority = torch.randperm(1000).float().view(1, 10, 100).expand(4, -1, -1)
    ladder = Ladder(priority, priority < 800, 0.2)
    shares = [(5 ** (level / (LEVELS - 1)) - 1) / 4 for level in range(LEVELS)]
    bound = torch.zeros(4, LEVELS)
    bound[1, :5] = torch.tensor([9, 0.5, 8, 4, 0])  # Its early dip does not count.
    bound[2], bound[3, 0] = math.nan, 0.9
    admitted = ((priority < 800) & (priority >= ladder.first_within(1, bound)[..., None])).sum(dim=(1, 2))
    assert admitted.tolist() == [0, math.ceil(800 * (shares[3] + 0.75 * (shares[4] - shares[3]))), 800, 0]
    assert ladder.threshold(torch.tensor([0.96, 0.98]).expand(4, -1))[0].tolist() == [32, -math.inf]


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
    plan = plan_blocks("adaptive", q, k, layout, 0.5, {"order": "window"}, 0.2, (64, 32), v=v, max_error=0.9)
    variances = q[0, 0].double().unflatten(0, (8, 64)).var(dim=1).sum(dim=1)
    expected = (variances / variances.max()).clamp(min=0.02)
    torch.testing.assert_close(
        (plan.thresholds.min() / plan.thresholds).flatten().double(), expected, rtol=1e-4, atol=0
    )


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
