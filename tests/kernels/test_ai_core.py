"""Every torch operator on the Ascend path must be one that runs on the AI Cores. The AI CPU is far slower."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cost.ascend import CALLS, Call, count
from mindsd_kit import SparseAttention
from mindsd_kit.kernels import ordering

WAN_480P, _, HUNYUAN_720P = CALLS
CONFIGS = {
    "balanced": (HUNYUAN_720P, {}),
    "window order": (WAN_480P, {"options": {"order": "window"}}),
    "limited rainfusion": (HUNYUAN_720P, {"method": "rainfusion"}),
    "window": (WAN_480P, {"method": "window", "max_error": None}),
    "fixed window": (WAN_480P, {"method": "window", "options": {"window": [6, 24, 24]}, "max_error": None}),
    "rainfusion_v1": (HUNYUAN_720P, {"method": "rainfusion_v1", "max_error": None}),
    "ada_bsa": (Call("", (8, 30, 52), 12, text=77), {"method": "ada_bsa", "max_error": None}),
}
QUICK = ("balanced", "window", "ada_bsa")


def on_ai_cpu(run):
    return sorted({(x.name, str(x.dtype)) for x in count(run).launches if x.ai_cpu_elements or x.waits})


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.full] * (x not in QUICK)) for x in CONFIGS])
def test_a_call_stays_on_the_ai_cores_and_never_waits(name):
    call, config = CONFIGS[name]
    attention = SparseAttention(backend="npu", min_tokens=0, **config)
    real = torch.empty(1, call.tokens, dtype=torch.bool, device="meta") if call.text else None
    attention.set_step(25, 50)

    def anew_and_with_a_kept_plan():
        for _ in range(2):
            attention(*call.tensors(), grid=call.grid, layer=0, text_len=call.text, text_position="last", key_mask=real)

    assert on_ai_cpu(anew_and_with_a_kept_plan) == []
    assert attention._engine.activity["dense"] == 0


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x.to(torch.uint8).sum(dtype=torch.uint8),
        lambda x: x.bool().gather(0, x),
        lambda x: x // 2,
        lambda x: torch.add(x.int(), x.int(), alpha=40),
        lambda x: x.float().erfinv(),
    ],
)
def test_an_unlisted_operator_or_dtype_is_found(operator):
    assert len(on_ai_cpu(lambda: operator(torch.empty(8, dtype=torch.int64, device="meta")))) == 1


@given(st.integers(0, 2**21 - 1), st.integers(1, 2**40), st.floats(0, 1, exclude_max=True))
def test_floor_divide_is_exact(quotient, divisor, rest):
    class OnDevice(torch.Tensor):
        is_cpu = False

    x = torch.tensor([quotient * divisor + min(int(rest * divisor), divisor - 1)]).as_subclass(OnDevice)
    assert ordering.floor_divide(x, divisor).item() == quotient
