"""Every operator on the pretend NPU, against the contract models."""

import json
import math

import pytest
import torch

from mindsd_kit import layers
from mindsd_kit.cli import main
from mindsd_kit.evaluate.cases import CASES
from mindsd_kit.evaluate.verify import LIMITS, run_case
from mindsd_kit.kernels import first_use
from mindsd_kit.kernels.ascend import rel_pos
from tests.ascend import contracts
from tests.support import oracle


def send(*tensors):
    return [None if x is None else x.to("npu") for x in tensors]


def assert_matches(out, expected):
    assert out.device.type == "npu"
    assert oracle.error(out.cpu(), expected) <= 2 * oracle.TOLERANCE[out.dtype]  # a bias or a part is rounded too


REACHED_BY = {
    "npu_block_sparse_attention": ("block_sparse_attention", "npu"),
    "npu_fusion_attention": ("fused_attention with bias", "npu"),
    "npu_prompt_flash_attention": ("RelPosAttention", "auto"),
}


def verify(capsys):
    with pytest.raises(SystemExit) as raised:
        main(["verify", "--device", "npu", "--json"])
    return raised.value.code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("dtypes", "against_vendor"), [([torch.bfloat16], 9), pytest.param(list(LIMITS), 24, marks=pytest.mark.full)]
)
def test_the_shared_precision_cases(dtypes, against_vendor, capsys, calls, monkeypatch):
    monkeypatch.setattr("mindsd_kit.evaluate.verify.LIMITS", {dtype: LIMITS[dtype] for dtype in dtypes})
    code, data = verify(capsys)
    assert code == 0, [row for row in data["cases"] if row["verdict"] == "FAIL"] + data["kernel_faults"]
    assert set(calls) >= {model.__name__ for model in contracts.MODELS}
    own = [row for row in data["cases"] if row["backend"] == "npu"]
    for row in own:
        within_limits = "sparse" not in row["operator"] or (row["dtype"] != "float32" and "size" not in row["operator"])
        assert row["verdict"] == ("pass" if within_limits else "skip")
    assert sum(row["vendor_error"] is not None for row in own) == against_vendor


def blamed_for(operator):
    """The sparse kernel takes its summaries through the dense operator."""
    return {operator, "npu_block_sparse_attention"} if operator == "npu_fusion_attention" else {operator}


def flip_block_mask(real):
    # Full rows stay, so that the model computes a result and does not just refuse an empty row.
    return lambda q, k, v, mask, *rest, **named: real(q, k, v, mask ^ (mask == 0).any(3, True), *rest, **named)


def flip_mask(real):
    return lambda *args, atten_mask=None, **kwargs: real(
        *args, atten_mask=None if atten_mask is None else ~atten_mask, **kwargs
    )


def drop_scale(real):
    return lambda *args, scale=None, scale_value=None, **kwargs: real(*args, **kwargs)


def bias_after_scale(real):
    return lambda *args, pse=None, **kwargs: real(*args, pse=None if pse is None else pse * kwargs["scale"], **kwargs)


def bias_before_scale(real):
    return lambda *args, pse_shift, **kwargs: real(*args, pse_shift=pse_shift / kwargs["scale_value"], **kwargs)


@pytest.mark.parametrize(
    ("operator", "mistake"),
    [
        ("npu_block_sparse_attention", flip_block_mask),
        ("npu_block_sparse_attention", drop_scale),
        ("npu_fusion_attention", flip_mask),
        ("npu_fusion_attention", drop_scale),
        ("npu_fusion_attention", bias_after_scale),
        ("npu_prompt_flash_attention", drop_scale),
        ("npu_prompt_flash_attention", bias_before_scale),
    ],
)
@pytest.mark.parametrize("caught_by", ["first use", "precision cases"])
def test_a_misread_contract_is_caught(operator, mistake, caught_by, monkeypatch, capsys):
    import torch_npu

    # One case that reaches the operator is enough, and all of them take seconds.
    name, backend = REACHED_BY[operator]
    only = [(next(case for case in CASES if case.operator == name), backend, torch.device("npu:0"), torch.float16)]
    monkeypatch.setattr("mindsd_kit.evaluate.verify.jobs", lambda *_, **__: only)
    monkeypatch.setattr(torch_npu, operator, mistake(getattr(torch_npu, operator)))
    if caught_by == "precision cases":
        monkeypatch.setattr("mindsd_kit.kernels.first_use.fault", lambda *_: None)
    code, data = verify(capsys)
    assert code == 1
    if caught_by == "first use":
        assert data["kernel_faults"]
        assert {fault.partition(" ")[0] for fault in data["kernel_faults"]} <= blamed_for(operator)
        assert any(fault.startswith(operator) for fault in data["kernel_faults"])
    else:
        assert any(row["verdict"] == "FAIL" for row in data["cases"])


@pytest.mark.parametrize("shape", [(2, 1, 1, 40), (1, 3, 30, 40), (2, 3, 1, 40), (30, 40), (2, 1, 30, 1), (40,)])
@pytest.mark.parametrize("kind", ["bool", "additive", "huge"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("largest_padding_mask", [0, 2**26])
def test_every_broadcast_of_a_mask(shape, kind, causal, largest_padding_mask, monkeypatch):
    monkeypatch.setattr("mindsd_kit.kernels.ascend.dense._LARGEST_PADDING_MASK", largest_padding_mask)
    q, k, v = oracle.random_qkv(2, 3, 30, 40, dtype=torch.float16)
    allowed = torch.rand(shape) < 0.6
    bias = {"bool": None, "additive": torch.randn(shape), "huge": 20000.0 * torch.randn(shape).sign()}[kind]
    mask = allowed if bias is None else bias.masked_fill(~allowed, -math.inf)
    out = layers.fused_attention(*send(q, k, v), mask=mask.to("npu"), causal=causal, backend="npu")
    allowed = allowed.expand(2, 3, 30, 40)
    assert_matches(out, oracle.attention(q, k, v, allowed.tril() if causal else allowed, bias=bias)[0])


@pytest.mark.parametrize(("size", "block", "reason"), [(72, 128, "64 or 128"), (64, 64, "multiples of 128")])
def test_outside_the_limits_auto_takes_another_path_and_npu_raises(size, block, reason, caplog):
    q, k, v = oracle.random_qkv(size=size, dtype=torch.float16)
    mask = oracle.random_blocks(q, k, (block, block))
    out = layers.block_sparse_attention(*send(q, k, v, mask), block_size=(block, block))
    assert_matches(out, oracle.attention(q, k, v, oracle.token_mask(mask, (block, block), 200, 200))[0])
    assert reason in caplog.text
    with pytest.raises(RuntimeError, match=reason):
        layers.block_sparse_attention(*send(q, k, v, mask), block_size=(block, block), backend="npu")


@torch.no_grad()
def test_relative_positions_go_in_runs_of_queries(calls, monkeypatch):
    monkeypatch.setattr(rel_pos, "_MAX_BIAS_ELEMENTS", 1)
    module = layers.RelPosAttention(64, 2, use_rel_pos=True, rel_pos_zero_init=False, input_size=(7, 7)).half()
    x = torch.randn(1, 15, 20, 64).half()
    expected = module.double()(x.double())
    assert_matches(module.half().to("npu")(x.to("npu")), expected)
    assert calls == {"npu_prompt_flash_attention": 1 + 3}


@pytest.mark.parametrize("operator", [model.__name__ for model in contracts.MODELS])
def test_an_operator_that_raises_after_its_check_costs_only_speed(operator, monkeypatch):
    cases = [case for case in CASES if case.layout != "TND" and "size" not in case.operator]

    def verdicts():
        return {
            run_case(case, "auto", torch.device("npu:0"), torch.float16).verdict
            for case in cases
            if case.operator != "sparse_attention"
        }

    monkeypatch.setattr("mindsd_kit.evaluate.verify._against_vendor", lambda *_: 0.0)
    assert verdicts() == {"pass"}
    monkeypatch.setattr(f"torch_npu.{operator}", lambda *_, **__: 1 / 0)
    assert verdicts() == {"pass"}
    assert {operator} <= {fault.partition(" ")[0] for fault in first_use.faults()} <= blamed_for(operator)
