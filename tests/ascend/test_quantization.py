"""`quantize` and 8-bit files on the pretend NPU."""

import pytest
import torch

from mindsd_kit import MindsdError
from mindsd_kit.kernels import first_use
from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.quantization import Linear8bit, check_device
from mindsd_kit.quantization.rounding import rotate, round_weight
from tests.support import oracle


def layer_and_input(dtype, code_type=torch.int8, rotation=0, bias=True):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(48, 21, bias, dtype=dtype), (30 * torch.randn(2, 5, 96)).to(dtype)[..., ::2]
    x[0, 0] = 0
    expected = x.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
    weight = rotate(layer.weight.detach().float(), rotation) if rotation else layer.weight
    Linear8bit.convert(layer, round_weight(weight, code_type)._replace(rotation=rotation))
    return layer.to("npu"), x.to("npu"), expected


@pytest.mark.parametrize(("dtype", "rotation", "bias"), [(torch.float16, 0, True), (torch.bfloat16, 16, False)])
def test_int8_runs_on_the_vendors_two_operators(dtype, rotation, bias, calls):
    layer, x, expected = layer_and_input(dtype, rotation=rotation, bias=bias)
    layer(x)
    calls.clear()
    result = layer(x)
    assert calls == {"npu_dynamic_quant": 1, "npu_quant_matmul": 1}
    assert result.dtype == dtype
    assert oracle.error(result.cpu(), expected) < 0.015


@pytest.mark.parametrize(("dtype", "code_type"), [(torch.float32, torch.int8), (torch.bfloat16, torch.float8_e4m3fn)])
def test_what_they_do_not_take_is_widened(dtype, code_type, calls):
    layer, x, expected = layer_and_input(dtype, code_type)
    assert oracle.error(layer(x).cpu(), expected) < 0.04
    assert not calls


def test_a_device_that_fails_on_rows_of_zeros_is_found_out(monkeypatch):
    operator = vendor.operator

    def quantise(x):
        codes, scale = operator("npu_dynamic_quant")(x)
        return codes, scale * scale / scale

    first_use.forget()
    monkeypatch.setattr(vendor, "operator", lambda name: quantise if name == "npu_dynamic_quant" else operator(name))
    layer, x, expected = layer_and_input(torch.bfloat16)
    assert oracle.error(layer(x).cpu(), expected) < 0.015
    assert "npu_quant_matmul" in first_use.faults()[0]
    first_use.forget()


def test_fp8_is_refused():
    check_device("int8", torch.device("npu"))
    with pytest.raises(MindsdError, match="use int8"):
        check_device("fp8", torch.device("npu"))
