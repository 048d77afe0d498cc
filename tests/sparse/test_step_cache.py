"""The step cache's arithmetic, without a model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindsd_kit.cache.placement import Budget, Gate
from mindsd_kit.cache.replay import with_latents
from mindsd_kit.cache.residuals import Residuals, trust
from mindsd_kit.cache.tape import Tape


@given(st.integers(1, 100), st.integers(10, 120), st.integers(0, 30), st.integers(0, 5))
def test_a_budget_is_kept_and_spread_evenly(percent, total, first, last):
    budget, steps = Budget(percent / 100, total, first, last), []
    for step in range(total):
        if budget.is_due(step):
            budget.spend(step)
            steps.append(step)
    assert len(steps) == max(percent * total // 100, budget.fixed)
    assert {0, total - 1, *range(min(first, total)), *range(total - last, total)} <= set(steps)
    gaps = [gap for gap in torch.tensor(steps).diff().tolist() if gap > 1]
    assert not gaps or max(gaps) - min(gaps) <= 1


@pytest.mark.parametrize(("threshold", "due"), [(0.29, True), (0.31, False)])
def test_the_gate_expects_the_output_to_follow_the_latents(threshold, due):
    gate, ones = Gate(threshold, total=20, first=0, last=0), torch.ones(3, 5)
    gate.observe("cond", 0 * ones, 9 * ones)
    gate.observe("cond", ones, 10 * ones)  # a tenth of the output for each unit of the latents
    assert gate.is_due(5, "cond", 4 * ones, lambda sums: 2 * sums) is due
    assert gate.is_due(5, "cond", torch.nan * ones, lambda sums: sums)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_residuals_against_float64(dtype):
    torch.manual_seed(0)
    a, slope, noise = torch.randn(3, 2, 7, 33, dtype=torch.float64)
    b, c = a + slope, a + 1.3 * slope + 0.1 * noise
    kept = Residuals(0, [a.to(dtype)], has_base=True)
    assert kept.advance(4, [b.to(dtype)]) is None
    weight = trust(kept.advance(6, [c.to(dtype)]))
    fitted = float(((c - b) * slope / 2).sum() / (slope / 2).square().sum())
    assert float(weight) == pytest.approx(fitted, abs=0.01)
    for position, expected in ((5, (b + c) / 2), (6, c), (7, c + fitted * (c - b) / 2), (20, c + fitted * (c - b))):
        torch.testing.assert_close(
            kept.at(position, weight)[0], expected.to(dtype), rtol=0, atol=8 * torch.finfo(dtype).eps
        )


def test_a_tape_repeats_the_loops_arithmetic():
    def guided(output, latents):
        uncond, cond = output[0].chunk(2)
        mixed = uncond + 4 * (cond - uncond)
        mixed *= cond.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True)
        mixed[:, 0] = 1
        return latents - torch.stack([row.T for row in mixed]).to(latents.dtype)[:, : latents.shape[1]]

    torch.manual_seed(0)
    (first, second), (earlier, latents) = torch.randn(2, 4, 3, 5), torch.randn(2, 2, 4, 3, dtype=torch.float64)
    tape = Tape()
    taped = guided(tape.watch((first,), lambda *_: (second,)), earlier)
    template = tape.close({"model_output": taped})
    assert type(taped + 0) is torch.Tensor
    assert torch.equal(taped, guided((first,), earlier))
    assert torch.equal(tape.run(template, latents, earlier)["model_output"], guided((second,), latents))


@pytest.mark.parametrize(
    "loop", [lambda x: torch.zeros(3).add_(x), lambda x: x + torch.randn_like(x), lambda x: torch.tensor(x.tolist())]
)
def test_what_a_tape_cannot_repeat_is_known(loop):
    tape = Tape()
    assert tape.close([loop(tape.watch(torch.ones(3), None))]) is None


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: torch.cat([x, x]).bfloat16(),
        lambda x: torch.cat([x, torch.ones(2, 9, 5)], dim=1),
        lambda x: torch.where(torch.arange(5) == 0, 7.0, x),
    ],
)
def test_corrected_latents_take_their_place_in_the_models_input(prepare):
    earlier, latents = torch.randn(2, 2, 3, 5, generator=torch.Generator().manual_seed(0))
    assert torch.equal(with_latents(prepare(earlier), latents, earlier), prepare(latents))
    assert torch.equal(with_latents(earlier.mT, latents, earlier), earlier.mT)
