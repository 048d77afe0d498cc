import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindsd_kit import MindsdError
from mindsd_kit.layers import roll, rolling


@pytest.fixture(autouse=True, scope="module", params=["_copy_quarters", "_gather_pixels"])
def _one_pass_at_any_size(request):
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(rolling, "_MIN_ELEMENTS", 1)
        patcher.setattr(rolling, "_copy_quarters", getattr(rolling, request.param))
        yield


def bits(x):
    return x.detach().contiguous().flatten().view(torch.uint8)


@given(
    shape=st.tuples(*[st.integers(1, 6)] * 4),
    dims=st.sampled_from([(1, 2), (2, 1), (-3, -2), (1, 2, 1), (2, 3), (0,), (1, 1)]),
    shifts=st.tuples(*[st.integers(-15, 15)] * 3),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    strided=st.booleans(),
)
def test_bit_for_bit_forward_and_backward(shape, dims, shifts, dtype, strided):
    x = torch.randn(shape).to(dtype)
    x = (x.mT if strided else x).requires_grad_()
    grad = torch.randn_like(x).masked_fill(x > 0, -0.0)
    ours, theirs = (function(x, list(shifts[: len(dims)]), dims) for function in (roll, torch.roll))
    assert torch.equal(bits(ours), bits(theirs))
    assert torch.equal(*(bits(torch.autograd.grad(out, x, grad)[0]) for out in (ours, theirs)))


@pytest.mark.parametrize(
    ("shape", "shifts", "dims"), [((5, 4), 3, None), ((5,), -2, 0), ((0, 3, 3, 2), (1, 1), (1, 2)), ((), 1, None)]
)
def test_other_forms(shape, shifts, dims):
    x = torch.randint(99, shape)
    assert torch.equal(roll(x, shifts, dims), torch.roll(x, shifts, () if dims is None else dims))


def test_in_and_out_of_inference_mode_and_in_place():
    x = torch.randn(2, 9, 13, 4)
    with torch.inference_mode():
        expected = roll(x, (2, 5), (1, 2))
    out = roll(x.requires_grad_(), (2, 5), (1, 2))
    assert torch.equal(out, expected)
    assert not out.grad_fn.saved_tensors
    out.mul_(2).sum().backward()
    assert (x.grad == 2).all()


def test_second_and_forward_derivatives():
    x = torch.randn(1, 3, 4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: roll(x, (1, -2), (1, 2)), x, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: roll(x, (1, -2), (1, 2)).square(), x)


def test_cached_indices_are_bounded_and_kept_per_device():
    for side in range(2, 50):
        for device in ("meta", "cpu"):
            x = torch.zeros(1, side, 3, 1, device=device)
            assert rolling._gather_pixels(x, 1, 1).device == rolling._source_pixels(side, 3, 1, 1, x.device).device
    assert rolling._source_pixels.cache_info().currsize == 32


@pytest.mark.parametrize(("shifts", "dims"), [((1, 2), 1), ((1, 2), None), (1, 4), (1.5, 1), (2**70, 1)])
def test_bad_arguments(shifts, dims):
    with pytest.raises(MindsdError, match=r"shifts=|dims="):
        roll(torch.zeros(1, 2, 3, 4), shifts, dims)
