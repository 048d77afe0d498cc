import json
from dataclasses import replace

import pytest
import torch

from mindsd_kit.evaluate import float64, planned_cases, verify
from mindsd_kit.kernels.attention import cpu
from mindsd_kit.kernels.attention.kernels import ATTENTION
from mindsd_kit.kernels.first_use import SeededTensors
from tests.support import oracle
from tests.support.plans import expected_results, random_problem, with_gains


@pytest.fixture(autouse=True)
def _no_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_table(mindsd):
    result = mindsd("verify", "--device", "cpu")
    assert result.code == 0
    assert "not usable: no Ascend device" in result.out
    assert "1/117" in result.err
    assert all(f"sparse_attention, {what}" in result.out for what in ("adaptive", "max_error", "8 bits"))
    assert result.out.endswith("117 passed, 0 failed, 0 skipped\n")


@pytest.mark.parametrize("spoil", [lambda out: out.zero_(), lambda out: out.fill_(float("nan")), lambda out: 1 / 0])
def test_a_faulty_kernel_exits_with_1(mindsd, monkeypatch, spoil):
    monkeypatch.setattr(
        ATTENTION,
        "kernels",
        [replace(cpu.KERNELS[0], run=lambda *arguments: spoil(arguments[5])), *ATTENTION.kernels[1:]],
    )
    monkeypatch.setattr(verify, "LIMITS", {torch.float32: verify.LIMITS[torch.float32]})
    result = mindsd("verify", "--device", "cpu", "--json")
    data = json.loads(result.out, parse_constant=pytest.fail)
    assert (result.code, data["passed"]) == (1, False)
    assert {row["backend"] for row in data["cases"] if row["verdict"] == "FAIL"} == {"cpu", "auto"}
    assert data["environment"]["torch"]


def test_the_limited_case_fails_without_its_limit(monkeypatch):
    attention = planned_cases.SparseAttention
    monkeypatch.setattr(planned_cases, "SparseAttention", lambda config: attention(config, max_error=None))
    (case,) = (case for case in planned_cases.PLANNED_CASES if "max_error" in case.operator)
    assert verify.run_case(case, "reference", torch.device("cpu"), torch.float32).error > 0.1


def test_on_a_gpu_the_second_call_may_not_wait(monkeypatch):
    modes = ["default"]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    seen = []
    planned_cases._without_waiting(
        lambda: seen.append(modes[-1]), SeededTensors(torch.device("cuda"), torch.half), "triton"
    )
    assert (seen, modes[-1]) == (["default", "error"], "default")


@pytest.mark.parametrize("seed", range(6))
def test_float64_executes_a_plan_as_the_oracle_does(seed):
    q, k, v, plan = random_problem(seed, torch.float32, junk=9.0, sizes=(16,))
    plan = with_gains(replace(plan, summary_size=plan.block_size[1] // 2), k)
    assert oracle.error(float64.planned_attention(q, k, v, plan), expected_results(q, k, v, plan, 0.25)[0]) < 1e-12
