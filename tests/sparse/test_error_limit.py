import json

import pytest
import torch

from mindsd_kit import SparseAttention, layers, load_config
from tests.support import oracle

GRID = (32, 64)


@pytest.fixture(scope="module")
def mixed_heads():
    """From heads that sparsity hardly changes to heads that it ruins, and their dense result."""
    torch.manual_seed(0)
    heads = [oracle.clustered_qkv(heads=1, spread=spread) for spread in (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.8, 1, 2)]
    q, k, v = (torch.cat(parts, dim=1) for parts in zip(*heads, strict=True))
    return q, k, v, oracle.attention(q, k, v)[0]


@pytest.mark.parametrize("method", ["adaptive", "rainfusion", "rainfusion_v1", "window"])
@pytest.mark.parametrize("limit", [0.03, 0.1])
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_every_head_stays_near_the_limit_and_the_report_says_so(mixed_heads, method, limit):
    q, k, v, dense = mixed_heads
    assert (
        oracle.head_errors(layers.sparse_attention(q, k, v, grid=GRID, method=method, sparsity=0.9), dense).max() > 0.3
    )
    attention = SparseAttention({"method": method, "sparsity": 0.9, "max_error": limit})
    errors = oracle.head_errors(attention(q, k, v, grid=GRID, layer=0), dense)
    assert errors.max() <= 1.1 * limit
    assert attention.report().error == pytest.approx(float(errors.mean()), abs=0.25 * limit)


@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_each_head_gets_its_own_budget_and_sparsity_is_a_ceiling(mixed_heads):
    attention, plans = SparseAttention({"sparsity": 0.75, "max_error": 0.05}), []
    attention._engine.listener = lambda call: plans.append(call.plan)
    attention(*mixed_heads[:3], grid=GRID, layer=0)
    kept = plans[0].block_mask[0].float().mean(dim=2)
    assert kept.min() == kept[0].max() == 0.25
    assert kept[-1].mean() > 0.6
    # Exact blocks, a summary for each 32 skipped keys, and the exact rows.
    rows = 48 + 64 + float(plans[0].added_rows.mean())
    assert attention.report().work == pytest.approx(float(kept.mean() + (1 - kept.mean()) / 32) + rows / 2048)


def test_a_limit_of_zero_is_dense():
    q, k, v = oracle.random_qkv(q_len=2048)
    oracle.assert_matches(layers.sparse_attention(q, k, v, grid=GRID, max_error=0), oracle.attention(q, k, v)[0])


@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_the_report_names_the_worst_layer_and_the_worst_head():
    attention = SparseAttention({"max_error": 0.3})
    easy, hard = oracle.clustered_qkv(spread=0.05), oracle.clustered_qkv(spread=1)
    for layer, qkv in enumerate([easy, hard, easy]):
        attention(*qkv, grid=GRID, layer=layer)
    report = attention.report()
    assert report.worst_layer[:2] == ("transformer", 1)
    assert report.error < report.worst_layer.error <= 0.3
    assert json.loads(json.dumps(report.to_dict()))["worst_layer"]["layer"] == 1
    assert "in layer 1 of transformer" in str(report)

    one_hard_head = SparseAttention({"max_error": 0.3})
    for qkv in ([torch.stack([x[:, 0], y[:, 0]], dim=1) for x, y in zip(easy, hard, strict=True)], easy):
        one_hard_head(*qkv, grid=GRID, layer=3)
    report = one_hard_head.report()
    assert report.worst_head[:3] == ("transformer", 3, 1)
    assert report.worst_head.error > 2 * report.worst_layer.error
    assert report.to_dict()["worst_head"]["head"] == 1
    assert "in head 1 of layer 3 of transformer" in str(report)


@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_rules_set_and_lift_the_limit():
    rules = [{"layers": 1, "max_error": None}, {"layers": 2, "max_error": "30%"}]
    config = load_config({"max_error": "1e-2", "rules": rules})
    assert [rule.sets_max_error for rule in load_config(config.to_dict()).rules] == [True, True]
    qkv, errors = oracle.clustered_qkv(spread=1), []
    for layer in range(3):
        attention = SparseAttention(config)
        attention(*qkv, grid=GRID, layer=layer)
        errors.append(attention.report().error)
    assert errors[1] is None
    assert errors[0] <= 0.01 < errors[2] <= 0.3


@pytest.mark.parametrize("batch", [2, 3])
def test_a_sample_gets_the_same_in_any_batch(batch):
    torch.manual_seed(0)
    qkv = [torch.cat(x) for x in zip(*(oracle.clustered_qkv(heads=2, spread=0.5) for _ in range(batch)), strict=True)]
    qkv[1][0, 0, ::50] *= 8
    real = torch.arange(2048) < torch.tensor([2048, 700, 1500])[:batch, None]
    together = layers.sparse_attention(*qkv, grid=GRID, max_error=0.05, key_mask=real)
    for at in range(batch):
        alone = layers.sparse_attention(*(x[at, None] for x in qkv), grid=GRID, max_error=0.05, key_mask=real[at, None])
        torch.testing.assert_close(together[at][:, real[at]], alone[0][:, real[at]])
