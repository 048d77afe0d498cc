"""The metric, priorities and selection, each against its definition in float64."""

import itertools
import math
from fractions import Fraction

import torch

from mindsd_kit.kernels.dispatch import Route
from mindsd_kit.kernels.planning.metric import METRIC
from mindsd_kit.kernels.planning.rank import RANK, BlockStats
from mindsd_kit.kernels.planning.select import SELECT
from mindsd_kit.plan import BlockPlan
from tests.support import oracle
from tests.support.planning import code_fixture

code = code_fixture()


def test_the_metric_is_the_second_moment_of_the_free_tokens(code):
    for pick, dtype in code.cases(8, interpreted=3):
        # The 512 draws meet each of these many tokens equally often.
        size, counts = pick.choice([1, 17, 40]), [pick.choice([1, 64, 256]) for _ in range(2)]
        heads, centred = pick.choice([1, 2]), pick.random() < 0.5
        x, order = (torch.randn(2, 300, 2, size) + 3).to(dtype).transpose(1, 2), torch.rand(2, 1, 300).argsort()
        for sample, count in enumerate(counts):
            x[sample, :, order[sample, 0, count:]] = math.nan
        got = code(METRIC, x, order, torch.tensor(counts), heads, centred, 0.7)
        for sample, count in enumerate(counts):
            rows = x[sample, :, order[sample, 0, :count]].double() * 0.7
            rows = (rows - centred * rows.mean(dim=1, keepdim=True)).reshape(heads, -1, size)
            tolerance = code.tolerance(1e-5)
            torch.testing.assert_close(
                got[sample].double(), rows.mT @ rows / rows.shape[1], rtol=tolerance, atol=tolerance
            )


def priorities(queries, keys, values, metric, scale, q_block, k_block, group):
    """For one head's real tokens, in order."""
    rows = []
    for block in queries.split(q_block):
        logits, factors = [], []
        for members in keys.split(group):
            offsets = members - members.mean(dim=0)
            variance = 1.0 if metric is None else float(((offsets @ metric) * offsets).sum(dim=1).mean())
            hidden = 0 if metric is None else variance / 2 if variance < 4 else 2 * math.sqrt(variance) - 2
            logits.append(scale * block.mean(dim=0) @ members.mean(dim=0) + math.log(len(members)) + hidden)
            factors.append(variance)
        mass = torch.stack(logits).softmax(dim=0)
        by_group = mass * torch.tensor(factors)
        if values is not None:
            rough = sum(share * members.mean(dim=0) for share, members in zip(mass, values.split(group), strict=True))
            by_group *= torch.stack([(each - rough).square().sum(dim=1).mean().sqrt() for each in values.split(group)])
        rows.append(torch.stack([part.sum() for part in by_group.split(k_block // group)]))
    return torch.stack(rows)


def test_priority_is_mass_times_distance_times_variance(code):
    kinds = itertools.cycle([(True, True), (False, True), (True, False), (False, False)])
    for (pick, dtype), (has_values, has_metric) in zip(code.cases(8, interpreted=4), kinds, strict=False):
        tokens, size, (k_block, group) = (
            pick.randint(100, 250),
            pick.choice([8, 40]),
            pick.choice([(12, 4), (32, 32), (64, 32)]),
        )
        q, k, v = oracle.random_qkv(2, 2, tokens, size=size, kv_heads=1, dtype=dtype)
        k, v = k * torch.rand(tokens, 1).mul(3).to(dtype), v[..., :5] + 7 if has_values else None
        root = torch.randn(2, 1, size, size) * 1.2 / size
        metric = root @ root.mT if has_metric else None
        order, lengths = torch.rand(2, 1, tokens).argsort(), torch.tensor([tokens, pick.randint(1, tokens)])
        plan = BlockPlan(
            torch.ones(1, 1, 1, 1, dtype=torch.bool), (48, k_block), order, order, lengths, summary_size=group
        )
        stats = BlockStats(*code.send(q, k, v, plan, metric), Route(code.backend))
        got, gains = RANK(stats.q, stats, 0.9, backend=code.backend)
        got = got.cpu()
        if has_metric:
            torch.testing.assert_close(gains, (stats.keys.variances / 4).clamp(max=0.5))
        else:
            assert gains is None
        for sample, head in itertools.product(range(2), range(2)):
            real = order[sample, 0, : lengths[sample]]
            own = q[sample, head], k[sample, 0], None if v is None else v[sample, 0]
            expected = priorities(
                *(None if x is None else x[real].double() for x in own),
                None if metric is None else metric[sample, 0].double(),
                *(0.9, 48, k_block, group),
            )
            rows, columns = expected.shape
            assert oracle.error(got[sample, head, :rows, :columns], expected) < code.tolerance(1e-4)
            assert not got[sample, head, :, columns:].any()


def test_selection_keeps_the_fixed_blocks_an_exact_share_and_what_reaches_the_threshold(code):
    for pick, _ in code.cases(30, interpreted=6):
        rows, blocks = pick.choice([1, 3, 5]), pick.choice([1, 10, 300])
        scores = (torch.randn(2, 1 if code.is_interpreted else 2, rows, blocks) * pick.choice([0, 2, 1e30])).round()
        scores[torch.rand_like(scores) < 0.05] = pick.choice([math.nan, math.inf, -math.inf, -0.0])
        fixed = torch.rand(*(pick.choice([1, n]) for n in scores.shape[:3]), blocks) < pick.choice([0, 0.3, 1])
        lengths = pick.choice([None, torch.randint(3 * blocks + 1, (2,))])
        share = pick.choice([Fraction(0), Fraction(1, 10**9), Fraction(3, 10), Fraction(999_999, 10**6)])
        threshold = pick.choice([None, torch.randn(*scores.shape[:3], 1)])
        got = code(SELECT, scores, fixed, lengths, 3, share, threshold)
        for at in itertools.product(*map(range, scores.shape[:3])):
            real = range(blocks if lengths is None else math.ceil(lengths[at[0]] / 3))
            row, is_fixed = scores[at].nan_to_num().tolist(), fixed.expand_as(scores)[at].tolist()
            free = sorted((i for i in real if not is_fixed[i]), key=lambda i, row=row: -row[i])
            kept = {i for i in real if is_fixed[i] or (threshold is not None and row[i] >= threshold[at])}
            assert set(got[at].nonzero()[:, 0].tolist()) == kept | set(free[: math.ceil(share * len(free))])
