import itertools
import math
from dataclasses import replace

import pytest
import torch

from mindsd_kit import MindsdError
from mindsd_kit.kernels.planning.risk import RISK, reference
from mindsd_kit.plan import BlockPlan, block_count
from tests.support import oracle
from tests.support.planning import INSTRUCTION_SETS, code_fixture, needs_native

code = code_fixture(*INSTRUCTION_SETS)


def random_call(tokens=90, size=8, blocks=(32, 20), dtype=torch.float32, shared=False, offsets=(0, 1, 7, -1)):
    """The second sample has padding that holds NaN."""
    q, k, _ = oracle.random_qkv(2, 4, tokens, size=size, kv_heads=2, dtype=dtype)
    leading = [(1, 1)] * 2 if shared else [(2, 4), (2, 2)]
    query_order, key_order = (torch.rand(*axes, tokens).argsort() for axes in leading)
    lengths = torch.tensor([tokens, tokens * 2 // 3])
    k = k.masked_fill((key_order.argsort() >= lengths[:, None, None])[..., None], math.nan)
    mask = torch.rand(*leading[0], *(block_count(tokens, block) for block in blocks)) < 0.4
    plan = BlockPlan(
        mask, blocks, query_order, key_order, lengths, row_distances=torch.randn(2, 4, tokens).mul(2).exp()
    )
    return q, k, torch.randn(2, 4, tokens), plan, torch.tensor(offsets, dtype=torch.int64) % tokens


def risk_of_row(q, k, lse, plan, offsets, scale, sample, head, token):
    keys = k[sample, head // 2].double()
    real = plan.key_order.expand(2, 2, -1)[sample, head // 2, : plan.key_lengths[sample]].tolist()
    if token not in real:
        return -1
    place = plan.query_order.expand(2, 4, -1)[sample, head].tolist().index(token)
    kept = plan.block_mask.expand(2, 4, -1, -1)[sample, head, place // plan.block_size[0]]
    longest = [max(real[at : at + 8], key=lambda key: keys[key].norm()) for at in range(0, len(real), 8)]
    met = longest + [key for key in ((token + offsets) % len(keys)).tolist() if key in real]
    skipped = [key for key in met if not kept[real.index(key) // plan.block_size[1]]]
    squares = (keys @ q[sample, head, token].double() * scale - lse[sample, head, token]).exp().square()
    distances = plan.row_distances[sample, head].double()
    far = min(distances[place] / distances[:: math.ceil(len(keys) / 128)].mean() / 4, 2)
    return float(squares[skipped].sum() * (1 + (4 * far) ** 2) + far**4 * min(squares[token], 1))


def test_against_float64(code):
    for pick, dtype in code.cases(6, interpreted=2):
        tokens, size = pick.randint(1, 100 if code.is_interpreted else 300), pick.choice([3, 40, 72])
        blocks = pick.choice([30, 64, 200]), pick.choice([1, 13, 200])
        call = *random_call(tokens, size, blocks, dtype, shared=pick.random() < 0.5), size**-0.5
        got = code(RISK, *call)
        for at in itertools.product(range(2), range(4), {0, tokens // 2, tokens - 1}):
            assert got[at] == pytest.approx(risk_of_row(*call, *at), rel=code.tolerance(1e-4, 2e-2))


@needs_native
def test_native_code_takes_more_keys_than_fit_one_chunk():
    call = *random_call(tokens=1500, size=4, blocks=(500, 64)), 0.3
    torch.testing.assert_close(RISK(*call), reference.risk(*call), rtol=1e-3, atol=1e-6)


def test_the_reference_reads_rows_in_slices_and_never_from_the_device(monkeypatch):
    call = random_call()
    whole = reference.risk(*call, 0.3)
    monkeypatch.setattr(reference, "elements_at_once", lambda device: 2000)
    torch.testing.assert_close(reference.risk(*call, 0.3), whole)
    assert RISK(*(x.to("meta") for x in call), 0.3).shape == whole.shape


@needs_native
def test_what_is_out_of_range_is_refused():
    q, k, lse, plan, offsets = random_call()
    for wrong in ((replace(plan, query_order=plan.query_order + 1), offsets), (plan, offsets + 1)):
        with pytest.raises(MindsdError):
            RISK(q, k, lse, *wrong, 0.3)
