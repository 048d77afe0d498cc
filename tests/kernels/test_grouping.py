import math

import pytest
import torch

from mindsd_kit import MindsdError
from mindsd_kit.kernels.planning.group import GROUP
from tests.support.planning import INSTRUCTION_SETS, Code, code_fixture, needs_native

code = code_fixture(*INSTRUCTION_SETS)


def group(code, x, size, metric=None, order=None, count=None):
    _, _, tokens, width = x.shape
    metric = (torch.eye(width) if metric is None else metric).expand(len(x), 1, -1, -1)
    order = (torch.arange(tokens) if order is None else order)[None, None]
    count = torch.tensor([tokens] if count is None else count)
    return code(GROUP, x, metric, order, count, tokens, size).long()


def test_only_the_free_tokens_move_and_none_is_lost(code):
    for pick, dtype in code.cases(25, interpreted=4):
        size = pick.choice([1, 7, 32, 1000])
        tokens, width = (
            pick.randint(1, min(4 * size if code.is_interpreted else 700, 700)),
            pick.choice([1, 17, 72, 256]),
        )
        x, order = torch.randn(2, width, tokens, 2).to(dtype).transpose(1, 3), torch.randperm(tokens)
        counts = [pick.randint(0, tokens), pick.choice([0, tokens])]
        x[:, 1, ::5] = pick.choice([0, math.nan, math.inf])
        for heads, count in zip(group(code, x, size, order=order, count=counts), counts, strict=True):
            for grouped in heads:
                assert torch.equal(grouped[count:], order[count:])
                assert torch.equal(grouped[:count].sort().values, order[:count].sort().values)


@pytest.mark.parametrize("tokens", [64, 1000, 1025])
def test_points_on_a_line_fall_into_runs(code, tokens):
    place, size = torch.randperm(tokens), 256 if code.is_interpreted and tokens > 64 else 32
    x = (place[:, None] * torch.randn(24) + 100)[None, None]
    groups = place[group(code, x, size)[0, 0]].split(size)
    assert all(members.max() - members.min() == len(members) - 1 for members in groups)


def test_the_metric_decides_what_is_alike(code):
    x = torch.randn(1, 1, 512, 2) * torch.tensor([10.0, 1.0])
    for axis in range(2):
        lower, upper = x[0, 0, group(code, x, 256, torch.eye(2)[axis].diag())[0, 0], axis].split(256)
        assert lower.max() < upper.min() or upper.max() < lower.min()


def test_tokens_that_are_not_free_and_other_samples_have_no_say(code):
    x = torch.randn(2, 2, 250, 16)
    before = group(code, x, 64, count=[150, 250])
    x[:, :, 150:] = math.nan
    assert torch.equal(group(code, x[:1], 64, count=[150]), before[:1])


@needs_native
def test_threads_do_not_change_the_groups():
    x, threads, results = torch.randn(1, 1, 3000, 16), torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(group(Code("cpu"), x, 32))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@needs_native
@pytest.mark.parametrize(("shift", "count", "size", "width"), [(1, 9, 2, 4), (0, 10, 2, 4), (0, 9, 0, 4), (0, 9, 2, 3)])
def test_native_code_refuses_what_is_out_of_range(shift, count, size, width):
    with pytest.raises(MindsdError):
        group(Code("cpu"), torch.randn(1, 1, 9, 4), size, torch.eye(width), torch.arange(9) + shift, [count])


def test_the_reference_never_reads_from_the_device():
    x, metric = torch.empty(1, 2, 300, 8, device="meta"), torch.empty(1, 2, 8, 8, device="meta")
    order = torch.empty(1, 2, 300, dtype=torch.int64, device="meta")
    assert GROUP(x, metric, order, order.sum()[None], 300, 32).shape == order.shape
