"""The norms and RoPE on the pretend NPU."""

import zipfile

import pytest
import torch

from mindsd_kit import MindsdError, compat, layers
from mindsd_kit.evaluate.tokenwise_cases import TOKENWISE_CASES
from mindsd_kit.evaluate.verify import run_case
from mindsd_kit.kernels import first_use
from tests.ascend import layer_contracts
from tests.ascend.conftest import WHEEL
from tests.support import oracle, tokenwise


def verdicts(backend, dtype=torch.bfloat16):
    return {run_case(case, backend, torch.device("npu:0"), dtype).verdict for case in TOKENWISE_CASES}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_precision_cases_keep_the_contracts(dtype, calls, monkeypatch):
    monkeypatch.setattr(torch, "native_layer_norm", layer_contracts.native_layer_norm)
    assert verdicts("npu", dtype) == {"pass"}
    assert set(calls) == {"npu_rms_norm", "npu_rotary_mul"}


def test_the_vendor_implements_torchs_layer_norm():
    with zipfile.ZipFile(WHEEL) as archive:
        schemas = archive.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    assert str(torch.ops.aten.native_layer_norm.default._schema).removeprefix("aten::") in schemas


@pytest.mark.parametrize(
    ("operator", "mistake"),
    [
        ("torch_npu.npu_rms_norm", lambda x, gamma, eps: torch.ops.npu.npu_rms_norm(x, gamma)),
        ("torch_npu.npu_rms_norm", lambda x, gamma, eps: torch.ops.npu.npu_rms_norm(x, 1 + gamma, eps)),
        ("torch_npu.npu_rotary_mul", lambda x, cos, sin, mode: torch.ops.npu.npu_rotary_mul(x, cos, sin)),
        ("torch_npu.npu_rotary_mul", lambda x, cos, sin, mode: torch.ops.npu.npu_rotary_mul(x, cos, -sin, mode)),
        ("torch_npu.npu_rotary_mul", lambda *_: 1 / 0),
        ("torch.native_layer_norm", lambda x, shape, w, b, eps: layer_contracts.native_layer_norm(x, shape, b, w, eps)),
    ],
)
def test_a_misread_contract_costs_only_speed(operator, mistake, monkeypatch):
    monkeypatch.setattr(operator, mistake)
    assert verdicts("auto") == {"pass"}
    assert {fault.partition(" ")[0] for fault in first_use.faults()} == {operator.partition(".")[2]}
    assert "FAIL" in verdicts("npu")


@pytest.mark.parametrize("mode", ["half", "interleaved"])
@pytest.mark.parametrize("shape", [(2, 1, 5, 4), (2, 3, 5, 4), (1, 3, 5, 4), (1, 1, 1, 4)])
def test_tables_outside_the_operators_limits_take_plain_torch(mode, shape, caplog):
    x, angles = torch.randn(2, 3, 5, 8), torch.randn(shape)
    inputs = [t.to("npu") for t in (x, angles.cos(), angles.sin())]
    oracle.assert_matches(layers.rope(*inputs, mode=mode).cpu(), tokenwise.rope(x, angles, mode))
    assert first_use.faults() == []
    if mode == "half" and shape[0] == 2:
        assert caplog.messages == []
    else:
        with pytest.raises(MindsdError, match="one table for all"):
            layers.rope(*inputs, mode=mode, backend="npu")


@torch.no_grad()
def test_compat_reaches_the_fused_operators_unless_told_not_to(calls, caplog):
    x, table = torch.randn(2, 5, 3, 8).half(), torch.rand(5, 8)

    def script(device, fused):
        y = compat.RMSNorm(8).to(device)(x.to(device), fused).half()
        y = compat.rotary_position_embedding(y, table.to(device), table.to(device), fused=fused)
        return (compat.get_activation_layer("gelu-fast")(y) if fused else y).cpu()

    oracle.assert_matches(script("npu", False), script("cpu", False))
    assert not calls
    assert oracle.error(script("npu", True), script("cpu", True)) < 2**-10  # The tables are rounded too.
    assert (set(calls), caplog.messages) == ({"npu_rms_norm", "npu_rotary_mul", "npu_fast_gelu"}, [])
