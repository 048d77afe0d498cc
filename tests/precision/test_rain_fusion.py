import pytest
import torch

from mindsd_kit import MindsdError, layers
from mindsd_kit.layers import masks
from tests.support import oracle
from tests.support.layouts import in_layout


def rain_fusion(q, k, v, mask, layout, operator=layers.rain_fusion_attention, **changes):
    select_idx, select_num_idx = masks.to_indices(mask)
    arguments = {
        **{name: in_layout(x, layout) for name, x in (("query", q), ("key", k), ("value", v))},
        "select_idx": select_idx,
        "select_num_idx": select_num_idx,
        "blockshape": [128, 128],
        "actual_seq_qlen": [q.shape[2]] * len(q),
        "actual_seq_kvlen": [k.shape[2]] * len(k),
        "q_input_layout": layout,
        "kv_input_layout": layout,
        "head_num": k.shape[1],
        "scale": q.shape[3] ** -0.5,
    }
    return operator(**{**arguments, **changes})


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
@pytest.mark.parametrize("kept", [1, 0.2])
def test_acceptance_case(layout, kept):
    q, k, v = oracle.random_qkv(1, 3, 4096, size=128, dtype=torch.float16)
    mask = oracle.random_blocks(q, k, kept=kept)
    out, _ = rain_fusion(q, k, v, mask, layout)
    by_block = zip(q.split(128, dim=2), mask.split(1, dim=2), strict=True)  # All logits at once would take gigabytes.
    exact = [oracle.attention(rows, k, v, oracle.token_mask(row, (128, 128), 128, 4096))[0] for rows, row in by_block]
    expected = in_layout(torch.cat(exact, dim=2), layout)
    difference = (out - expected).abs()
    assert ((difference <= 1e-3) | (difference <= 1e-3 * expected.abs())).double().mean() >= 0.999
    assert difference.max() < 0.1
    oracle.assert_matches(out, expected)


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sequences_of_different_lengths_with_unsorted_lists(layout, dtype):
    q_lens, kv_lens, blocks = [130, 0, 1, 257, 40], [300, 5, 129, 64, 0], (64, 128)
    q, k, v = oracle.random_qkv(5, 4, 260, 300, 72, kv_heads=2, dtype=dtype)
    expected, expected_lse = torch.zeros(q.shape, dtype=torch.float64), torch.full((5, 4, 260, 1), -torch.inf)
    lists = []
    for i, (rows, columns) in enumerate(zip(q_lens, kv_lens, strict=True)):
        own = (q[i, None, :, :rows], k[i, None, :, :columns], v[i, None, :, :columns])
        mask = oracle.random_blocks(*own[:2], blocks, kept=0.6)
        out, lse = oracle.attention(*own, oracle.token_mask(mask, blocks, rows, columns), scale=0.2)
        expected[i, :, :rows], expected_lse[i, :, :rows, 0] = out[0], lse[0]
        lists += [[head.nonzero().flatten().tolist()[::-1] for head in row] for row in mask[0].transpose(0, 1)]

    def pack(x, lengths):
        return x if layout == "BNSD" else torch.cat([x[i, :, :n].transpose(0, 1) for i, n in enumerate(lengths)])

    out, lse = torch.ops.mindsd_kit.rainfusionattention(
        *(pack(q, q_lens), pack(k, kv_lens), pack(v, kv_lens)),
        torch.tensor([[(kept + [-1] * 3)[:3] for kept in row] for row in lists]),
        torch.tensor([[len(kept) for kept in row] for row in lists]),
        *(blocks, None, q_lens, kv_lens, None, layout, layout, 2, 0, 0.2),
    )
    oracle.assert_matches(out, pack(expected, q_lens))
    torch.testing.assert_close(lse, pack(expected_lse, q_lens))


def test_vendor_defaults_and_opcheck():
    q, k, v = oracle.random_qkv(heads=3)
    arguments = (*(in_layout(x, "TND") for x in (q, k, v)), *masks.to_indices(oracle.random_blocks(q, k, kept=1)))
    out, _ = layers.rain_fusion_attention(*arguments, [128, 128])
    oracle.assert_matches(out, in_layout(oracle.attention(q, k, v, scale=1)[0], "TND"))
    torch.library.opcheck(torch.ops.mindsd_kit.rainfusionattention.default, (*arguments, [128, 128]))


def lists(*entries, count=None):
    rows = torch.tensor(entries).expand(2, 2, -1)
    return {"select_idx": rows, "select_num_idx": torch.full((2, 2), len(entries) if count is None else count)}


@pytest.mark.parametrize("operator", [layers.rain_fusion_attention, torch.ops.mindsd_kit.rainfusionattention])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_input_layout": "BSND", "kv_input_layout": "BSND"}, "'BSND' is not supported"),
        ({"kv_input_layout": "BNSD"}, "must equal"),
        (lists(0, 2), "out of range"),
        (lists(-2), "out of range"),
        (lists(1, 1), "repeated"),
        (lists(0, 1, count=3), "past the end"),
        (lists(0, -1), "past the list"),
        (lists(0, count=-1), "negative"),
        ({"select_idx": torch.zeros(2, 2, 2)}, "int64"),
        ({"actual_seq_qlen": [100, 200], "actual_seq_kvlen": [100, 100]}, "add up"),
        ({"actual_seq_qlen": [100, 100]}, "2 sequences"),
        ({"actual_seq_kvlen": None}, "both"),
        ({"blockshape": [64, 128]}, "first two axes"),
        ({"head_num": 3}, "head_num=3"),
        ({"attn_mask": torch.ones(1)}, "attn_mask"),
        ({"mask_type": 1}, "mask_type"),
        ({"inner_precise": 7}, "inner_precise"),
    ],
)
def test_faults_raise_runtime_errors_that_name_the_cause(operator, change, message):
    q, k, v = oracle.random_qkv()
    with pytest.raises(RuntimeError, match=message) as raised:
        rain_fusion(q, k, v, oracle.random_blocks(q, k), "TND", operator, **change)
    assert isinstance(raised.value, MindsdError)


@pytest.mark.parametrize("kept", [0, 0.4, 1])
def test_converters_round_trip(kept):
    mask = torch.rand(3, 2, 4, 7) < kept
    select_idx, counts = masks.to_indices(mask)
    wanted = mask[2, 1, 3].nonzero().flatten().tolist()
    assert select_idx[11, 1].tolist() == wanted + [-1] * (select_idx.shape[2] - len(wanted))
    assert counts[11, 1] == len(wanted)
    assert torch.equal(masks.from_indices(select_idx, counts, 7, batch=3), mask)
