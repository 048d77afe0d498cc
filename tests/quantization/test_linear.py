"""One 8-bit layer against float64, and what it asks of a GPU."""

import weakref

import pytest
import torch
from diffusers.models.attention import FeedForward
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindsd_kit.quantization import Linear8bit, products
from mindsd_kit.quantization.rounding import CODE_TYPES, round_weight
from tests.support import oracle

LIMITS = {"int8": 0.02, "fp8": 0.05}
kinds = pytest.mark.parametrize("kind", CODE_TYPES)


def convert(module, kind):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            Linear8bit.convert(layer, round_weight(layer.weight, CODE_TYPES[kind]))
    return module


def exact(layer, x):
    return x.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias.double())


def rounded(x, kind):
    """Each value at the nearest code, found by search."""
    codes = torch.arange(-127, 128, dtype=torch.int8).view(CODE_TYPES[kind]).double()
    codes = codes[codes.isfinite()]
    step = x.double().abs().amax(-1, keepdim=True) / codes.max()
    return codes[(x.double()[..., None] / step[..., None] - codes).abs().argmin(-1)] * step


@kinds
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 7), max_size=3), st.integers(2, 40), st.integers(1, 21), st.booleans())
def test_both_sides_are_rounded_by_rows(kind, leading, columns, rows, bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(columns, rows, bias)
    x = torch.randn(*leading, 2 * columns)[..., ::2] * torch.randn(*leading, 1).mul(5).exp()
    expected = rounded(x, kind) @ rounded(layer.weight, kind).T + (layer.bias if bias else 0)
    oracle.assert_matches(convert(layer, kind)(x), expected)


@kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_zero_rows_and_large_values_stay_finite(kind, dtype, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(products, "_multiply_as_floats", products._multiply)
    torch.manual_seed(0)
    layer = torch.nn.Linear(512, 128, dtype=dtype)
    layer.weight.data[3] = 0
    x = (torch.randn(5, 512) * torch.tensor([0, 1e-5, 1, 16, 1e4])[:, None]).to(dtype)
    expected = exact(layer, x)
    result = convert(layer, kind)(x)
    assert result.dtype == dtype
    assert torch.equal(result[0], layer.bias)
    assert max(map(oracle.error, result, expected)) < LIMITS[kind]


@kinds
def test_a_rows_result_does_not_depend_on_the_others(kind, monkeypatch):
    layer, x = convert(torch.nn.Linear(16, 32), kind), torch.randn(600, 16)
    whole = layer(x)
    monkeypatch.setattr(products, "_CHUNK_ELEMENTS", 1)
    x[0] = torch.nan
    torch.testing.assert_close(layer(x)[1:], whole[1:])
    assert layer(x[:0]).shape == (0, 32)


def test_autocast_and_gradients():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 16), torch.randn(9, 64)
    expected, gradient = exact(layer, x), layer.weight.sum(0).expand(9, -1)
    convert(layer, "int8")
    with torch.autocast("cpu", torch.float16):
        result = layer(x)
    assert result.dtype == torch.float16
    assert oracle.error(result, expected) < LIMITS["int8"]
    layer(x.requires_grad_()).sum().backward()
    assert oracle.error(x.grad, gradient) < LIMITS["int8"]


@kinds
def test_one_graph_serves_every_length(kind):
    torch.compiler.reset()
    layer = convert(torch.nn.Linear(16, 48), kind)
    compiled = torch.compile(layer, backend="eager", dynamic=True, fullgraph=True)
    for length, stance in ((7, "default"), (64, "fail_on_recompile"), (301, "fail_on_recompile")):
        x = torch.randn(2, length, 16)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), layer(x))


class Trace(TorchDispatchMode):
    """The peak of what operators allocate, and the operands of each 8-bit product."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.products = {}, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in given:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.alive.values()))
        if func.__name__.startswith(("_int_mm", "_scaled_mm")):
            self.products.append([(x.shape, x.stride()) for x in args[:2]])
        return result


def trace(kind, tokens):
    """Wan 14B's feed-forward. Meta tensors have no values, so any wait for the device would raise."""
    with torch.device("meta"):
        module = FeedForward(5120, inner_dim=13824, activation_fn="gelu-approximate").bfloat16()
        x = torch.empty(1, tokens, 5120, dtype=torch.bfloat16)
    module = convert(module, kind) if kind else module
    with torch.no_grad(), Trace() as traced:
        module(x)
    return traced


@kinds
def test_no_more_memory_than_16_bits_and_only_shapes_that_cublas_takes(kind):
    long, short = trace(kind, 75_600), trace(kind, 7)
    assert 3 * 2**30 < long.peak <= trace(None, 75_600).peak
    assert len(short.products) == 2
    for (left, left_strides), (_, right_strides) in long.products + short.products:
        assert left[0] % 32 == 0
        assert left_strides[1] == right_strides[0] == 1


def test_widths_that_cublas_refuses_are_widened():
    layer = convert(torch.nn.Linear(40, 32, device="meta"), "int8")
    with Trace() as traced:
        assert layer(torch.empty(64, 40, device="meta")).shape == (64, 32)
    assert not traced.products
