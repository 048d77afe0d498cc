"""Ascend's planning kernels on the pretend NPU. Where one promises what the reference does, it takes the same tests."""

import itertools
import math

import pytest
import torch

from mindsd_kit import layers
from mindsd_kit.kernels.dispatch import Route
from mindsd_kit.kernels.planning.moments import MOMENTS
from mindsd_kit.kernels.planning.rank import RANK, BlockStats
from mindsd_kit.kernels.planning.risk import RISK
from mindsd_kit.plan import BlockPlan
from tests.kernels import test_check as test_check_cases
from tests.kernels import test_grouping, test_ranking
from tests.kernels import test_risk as test_risk_cases
from tests.support import oracle
from tests.support.planning import Code


class NpuCode(Code):
    @property
    def device(self):
        return torch.device("npu:0")

    def cases(self, count, interpreted):
        return super().cases(min(count, 6), interpreted)  # The pretend NPU is slow.


@pytest.fixture
def code():
    return NpuCode("npu")


@pytest.mark.parametrize(
    "test",
    [
        test_ranking.test_the_metric_is_the_second_moment_of_the_free_tokens,
        test_ranking.test_selection_keeps_the_fixed_blocks_an_exact_share_and_what_reaches_the_threshold,
        test_grouping.test_only_the_free_tokens_move_and_none_is_lost,
        test_grouping.test_tokens_that_are_not_free_and_other_samples_have_no_say,
    ],
)
def test_as_the_reference(test, code):
    test(code)


@pytest.mark.parametrize("tokens", [64, 1000, 1025])
def test_points_on_a_line_fall_into_runs_as_far_as_eight_bits_tell_them_apart(code, tokens):
    place = torch.randperm(tokens)
    x = (place[:, None] * torch.randn(24) + 1e5)[None, None]
    groups = place[test_grouping.group(code, x, 32)[0, 0]].split(32)
    assert all(members.max() - members.min() < len(members) + tokens / 2**7 for members in groups)


def test_the_metric_decides_what_is_alike(code):
    x = torch.randn(1, 1, 512, 2) * torch.tensor([10.0, 1.0])
    for axis in range(2):
        lower, upper = x[0, 0, test_grouping.group(code, x, 256, torch.eye(2)[axis].diag())[0, 0], axis].split(256)
        assert min(lower.max() - upper.min(), upper.max() - lower.min()) < 0.01


def padded_problem(pick, dtype, step=1):
    """Two samples, of which the second has padding that holds NaN."""
    tokens = step * pick.randint(130 // step, 300 // step)
    q, k, v = oracle.random_qkv(2, 4, tokens, size=pick.choice([16, 40]), kv_heads=2, dtype=dtype)
    order = torch.rand(2, 1, tokens).argsort()
    lengths = pick.choice([None, torch.tensor([tokens, step * pick.randint(1, 100 // step)])])
    for x in (q, k, v) if lengths is not None else ():
        x[1, :, order[1, 0, lengths[1] :]] = math.nan
    stored = [x.transpose(1, 2).contiguous().transpose(1, 2) if pick.random() < 0.5 else x for x in (q, k, v)]
    return *stored, BlockPlan(torch.ones(1, 1, 1, 1, dtype=torch.bool), (tokens, tokens), order, order.int(), lengths)


def test_moments(code):
    for pick, dtype in code.cases(12, 0):
        x, _, _, plan = padded_problem(pick, dtype)
        root = torch.randn(2, 4, x.shape[3], x.shape[3])
        arguments = x, plan.key_order, plan.key_lengths, pick.choice([7, 128]), pick.choice([None, root @ root.mT])
        got, expected = code(MOMENTS, *arguments), MOMENTS(*arguments, backend="reference")
        torch.testing.assert_close(got.means, expected.means)
        for ours, right in zip(got[1:], expected[1:], strict=True):
            assert oracle.error(ours, right) < 2 * oracle.TOLERANCE[dtype]  # of squares


def test_priorities_are_the_references_where_groups_are_too_small_to_sample(code):
    for (pick, dtype), has_metric in zip(code.cases(8, 0), itertools.cycle([True, False])):
        q, k, _, plan = padded_problem(pick, dtype, step=8)
        plan = BlockPlan(plan.block_mask, (8, 24), plan.query_order, plan.key_order, plan.key_lengths, summary_size=8)
        metric = torch.rand(2, 2, q.shape[3]).diag_embed() * 8 / q.shape[3] if has_metric else None
        stats = BlockStats(q, k, None, plan, metric, Route("reference"))
        (got, gains), (expected, right) = RANK(q.to("npu"), stats.to("npu"), 0.3), RANK(q, stats, 0.3)
        for sample, length in enumerate(plan.lengths(k) // 8):
            torch.testing.assert_close(got.cpu()[sample, :, :length], expected[sample, :, :length])
            if has_metric:
                torch.testing.assert_close(gains.cpu()[sample, :, :length], right[sample, :, :length])


def test_check(code, monkeypatch):
    test_check_cases.test_against_float64_at_any_scale_of_the_values(code, monkeypatch)


def test_risk(code):
    for pick, dtype in code.cases(6, 0):
        # With blocks of one query, there are more of them than the operator takes heads.
        sizes = pick.choice([1, 90, 301]), pick.choice([16, 40]), (pick.choice([1, 30, 64]), pick.choice([1, 13, 200]))
        call = test_risk_cases.random_call(*sizes, dtype, shared=pick.random() < 0.5, offsets=())
        call = *call, pick.choice([0.3, 0.01, -0.2])
        got = code(RISK, *call)
        for at in itertools.product(range(2), range(4), {0, sizes[0] // 2, sizes[0] - 1}):
            expected = test_risk_cases.risk_of_row(*call, *at)
            assert got[at] == pytest.approx(expected, rel=max(16 * oracle.TOLERANCE[dtype], 1e-4))  # of logits


@pytest.mark.parametrize("max_error", [pytest.param(None, marks=pytest.mark.full), 0.05])
def test_a_whole_call_with_text_and_padding(max_error, caplog):
    q, k, v = (x.half() for x in oracle.clustered_qkv(2, 2, 1024 + 70, 64, spread=0.2))
    real = torch.arange(1024 + 70) < torch.tensor([[1024 + 70], [1024 + 9]])
    exact = oracle.attention(q, k, v, real[:, None, None])[0]
    inputs = [x.masked_fill(~real[:, None, :, None], math.nan).to("npu") for x in (q, k, v)]
    call = {"grid": (4, 16, 16), "text_len": 70, "text_position": "last", "method": "adaptive", "max_error": max_error}
    out = layers.sparse_attention(*inputs, **call, key_mask=real.to("npu"), backend="npu").cpu()
    assert oracle.head_errors(out[:, :, :1033], exact[:, :, :1033]).max() < (max_error or 0.1)
    assert not caplog.messages
