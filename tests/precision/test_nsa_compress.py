import pytest
import torch

from mindsd_kit import MindsdError, layers
from tests.support import oracle

LENGTHS = [32, 43, 80, 16, 0, 144, 192]  # 80 and 144 cross a page
DUE = [0, 2, 5, 6]


def problem(dtype=torch.float32):
    return {
        "input": torch.randn(21, 64, 3, 20).to(dtype),
        "weight": torch.randn(32, 3).to(dtype),
        "slot_mapping": torch.randperm(10, dtype=torch.int32)[:7],
        "compress_block_size": 32,
        "compress_stride": 16,
        "page_block_size": 64,
        "block_table": torch.randperm(21, dtype=torch.int32).view(7, 3),
        "actual_seq_len": LENGTHS,
        "cache": torch.randn(10, 3, 20).to(dtype),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_due_sequences_are_compressed_and_the_rest_untouched(dtype):
    given = problem(dtype)
    cache, before, slots = given["cache"], given["cache"].clone(), given["slot_mapping"][DUE].tolist()
    given["slot_mapping"][1] = given["block_table"][0, 1:] = given["block_table"][4] = -1  # placeholders, never read
    assert layers.nsa_compress_infer(**given) is cache
    for i, slot in zip(DUE, slots, strict=True):
        window = given["input"][given["block_table"][i]].flatten(0, 1)[LENGTHS[i] - 32 : LENGTHS[i]]
        oracle.assert_matches(cache[slot], torch.einsum("lnd,ln->nd", window.double(), given["weight"].double()))
    others = [slot for slot in range(10) if slot not in slots]
    assert torch.equal(cache[others], before[others])


def test_nobody_is_due():
    given = {**problem(), "actual_seq_len": torch.full((7,), 43)}
    before = given["cache"].clone()
    assert torch.equal(layers.nsa_compress_infer(**given), before)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("slot_mapping", lambda x: x.index_fill(0, torch.tensor(6), 10), "sequence 6 the value 10"),
        ("slot_mapping", lambda x: x.index_fill(0, torch.tensor(6), -1), "out of range"),
        ("slot_mapping", torch.zeros_like, "unique"),
        ("slot_mapping", lambda x: x[:6], "7, 6 and 7 entries"),
        ("block_table", lambda x: x.index_fill(1, torch.tensor(2), 21), "sequence 5 the value 21"),
        ("block_table", lambda x: x - 21, "out of range"),
        ("block_table", lambda x: None, "needed"),
        ("actual_seq_len", lambda x: [*x[:6], 208], "from 0 to 192"),
        ("actual_seq_len", lambda x: [*x[:6], -16], "from 0"),
        ("page_block_size", lambda x: 128, "input has shape"),
        ("compress_stride", lambda x: 0, "compress_stride=0"),
        ("weight", lambda x: x.T, "weight has shape"),
        ("weight", lambda x: x.half(), "one floating dtype"),
    ],
)
def test_faults_raise_before_anything_is_written(name, spoil, message):
    given = problem()
    before = given["cache"].clone()
    with pytest.raises(MindsdError, match=message):
        layers.nsa_compress_infer(**{**given, name: spoil(given[name])})
    assert torch.equal(given["cache"], before)
