import math

import pytest
import torch

from mindsd_kit import MindsdError
from mindsd_kit.kernels.planning.moments import MOMENTS
from tests.support.planning import INSTRUCTION_SETS, code_fixture, needs_native

code = code_fixture(*INSTRUCTION_SETS)


def test_against_float64(code):
    for pick, dtype in code.cases(30, interpreted=8):
        tokens, width = pick.randint(1, 200 if code.is_interpreted else 1200), pick.choice([1, 17, 72, 256])
        group = pick.choice([1, 7, 32, 100, 200 if code.backend == "triton" else 2000])
        x, order = torch.randn(2, width, tokens, 2).to(dtype).transpose(1, 3), torch.rand(2, 2, tokens).argsort()
        has_metric, lengths = pick.random() < 0.5, pick.choice([None, torch.randint(tokens + 1, (2,))])
        root = torch.randn(2, 2, width, width) / width if has_metric else torch.eye(width).expand(2, 2, -1, -1)
        counts = [tokens] * 2 if lengths is None else lengths.tolist()
        for sample, count in enumerate(counts):
            x[sample].scatter_(1, order[sample, :, count:, None].expand(-1, -1, width), math.nan)
        got = code(
            MOMENTS, x, pick.choice([order, order.int()]), lengths, group, root @ root.mT if has_metric else None
        )

        means, variances, distances = expected = [torch.zeros_like(each, dtype=torch.float64) for each in got]
        for sample, count in enumerate(counts):
            ordered = x.take_along_dim(order[..., None], dim=2)[sample, :, :count].double()
            for index, rows in enumerate(ordered.split(group, dim=1) if count else ()):
                squares = ((rows - rows.mean(dim=1, keepdim=True)) @ root[sample].double()).square().sum(dim=2)
                means[sample, :, index], variances[sample, :, index] = rows.mean(dim=1), squares.mean(dim=1)
                distances[sample, :, index, : rows.shape[1]] = squares
        for ours, right in zip(got, expected, strict=True):
            torch.testing.assert_close(ours.double(), right, rtol=code.tolerance(1e-5), atol=code.tolerance(1e-5))


@needs_native
@pytest.mark.parametrize(("order", "count"), [(torch.arange(1, 10), 9), (torch.arange(8), 8), (torch.arange(9), 10)])
def test_what_is_out_of_range_is_refused(order, count):
    with pytest.raises(MindsdError):
        MOMENTS(torch.randn(1, 1, 9, 4), order[None, None], torch.tensor([count]), 2, None)


def test_the_reference_never_reads_from_the_device():
    x, order = torch.empty(1, 2, 300, 8, device="meta"), torch.empty(1, 2, 300, dtype=torch.int64, device="meta")
    assert MOMENTS(x, order, order.sum()[None], 32, None).distances.shape == (1, 2, 10, 32)
