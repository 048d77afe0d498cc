"""The step cache's arithmetic, without a model."""

import diffusers as d
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindsd_kit.cache.conditioning import Conditioning
from mindsd_kit.cache.guidance import branches_in, change_of_guidance, find_mix
from mindsd_kit.cache.placement import Budget, Gate, planned_steps
from mindsd_kit.cache.schedulers import level_of
from mindsd_kit.cache.tensors import map_tensors, tensors_in


def test_torchs_private_pytree_sees_through_diffusers_outputs():
    output = ([d.models.modeling_outputs.Transformer2DModelOutput(sample=torch.ones(2))], None, {"rest": torch.ones(1)})
    doubled = map_tensors(torch.add, output, output)
    assert (doubled[0][0].sample.tolist(), doubled[1]) == ([2, 2], None)
    assert list(map(len, tensors_in(doubled))) == [2, 1]


@given(st.integers(1, 100), st.integers(10, 120), st.integers(0, 30), st.integers(0, 5))
def test_a_budget_is_kept_and_spread_evenly(percent, total, first, last):
    steps = planned_steps(percent / 100, total, first, last)
    assert len(steps) == max(percent * total // 100, Budget(percent / 100, total, first, last).fixed)
    assert {0, total - 1, *range(min(first, total)), *range(total - last, total)} <= set(steps)
    *gaps, final = [gap for gap in torch.tensor(steps).diff().tolist() if gap > 1] or [0]
    assert not gaps or max(*gaps, final) - min(gaps) <= 1


def test_steps_out_of_turn_do_not_starve_the_later_ones():
    budget, steps = Budget(0.5, 50, 0, 0), []
    for step in range(50):
        if step < 25 or budget.is_due(step):
            budget.spend(step)
            steps.append(step)
    assert max(torch.tensor(steps).diff()) == 3


@pytest.mark.parametrize(("threshold", "due"), [(0.29, True), (0.31, False)])
def test_the_gate_expects_the_output_to_follow_the_latents(threshold, due):
    gate, ones = Gate(threshold, total=20, first=0, last=0), torch.ones(3, 5)
    gate.observe(0 * ones, [9 * ones])
    gate.observe(ones, [10 * ones])  # a tenth of the output for each unit of the latents
    assert gate.is_due(5, 4 * ones) is due
    assert gate.is_due(5, torch.nan * ones)


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("name", ["DDIM", "DDPM", "EulerDiscrete", "HeunDiscrete", "EDMEuler"])
def test_a_level_gives_the_schedulers_own_clean_sample(name, kind):
    if (name, kind) == ("EDMEuler", "sample"):
        return pytest.skip("it has no such prediction")
    unclipped = {"clip_sample": False} if name.startswith("DD") else {}
    scheduler = getattr(d, f"{name}Scheduler")(prediction_type=kind, **unclipped)
    scheduler.set_timesteps(10)
    output, latents = torch.randn(2, 1, 3, 5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for timestep in scheduler.timesteps[:4]:
        level = level_of(scheduler, timestep)
        clean = scheduler.step(output, timestep, latents).pred_original_sample.double()
        assert (level.of_output * output + level.of_latents * latents - clean).norm() < 1e-4 * clean.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("layout", ["separate", "batched", "listed", "with variances"])
def test_a_change_of_the_guidance_scale_against_float64(layout, dtype, tolerance):
    latents, uncond, change = torch.randn(3, 2, 3, 21, 37, generator=torch.Generator().manual_seed(0)).to(dtype)
    cond = uncond + 0.1 * change
    both = torch.cat([uncond, cond])
    outputs = {
        "separate": [(cond,), (uncond,)],
        "batched": [both],
        "listed": [list(both[:, :, None])],
        "with variances": [torch.cat([both, both.flip(0)], dim=1)],
    }[layout]
    branches = branches_in(outputs, latents)
    was, now = (find_mix(latents / 2 - (uncond + s * (cond - uncond)), branches, latents) for s in (3, 7))
    expected = -4 * (cond.double() - uncond.double())
    assert (change_of_guidance(branches, was, now) - expected).norm() < tolerance * expected.norm()
    assert was.of_latents.flatten().tolist() == pytest.approx([0.5, 0.5], abs=tolerance)


def test_guidance_that_cannot_be_explained_changes_nothing():
    latents, *branches, first, second = torch.randn(5, 1, 3, 40, 40, generator=torch.Generator().manual_seed(0))
    was, now = (find_mix(guided, branches, latents) for guided in (first, second))
    assert not change_of_guidance(branches, was, now).any()


@pytest.mark.parametrize(
    ("name", "values", "jumps"),
    [
        ("text", [1, 1, 1.01, 1.02, 1.01], []),
        ("text", [1, 1.1, 1.2, 1.3, 1.3], [1]),
        ("text", [1, 1.1, 1, 1.1, 1.1], [1, 2, 3]),
        ("controlnet_hints", [1, 1.04, 1.1, 1.25, 0, 0, 1], [4, 6]),
        ("audio_timestep", [9, 5, 1], []),
    ],
)
@pytest.mark.parametrize("form", ["tensor", "in place", "number"])
def test_jumps_are_told_from_drifts(name, values, jumps, form):
    conditioning, same, found = Conditioning(), torch.ones(2, 3), []
    for step, value in enumerate(values):
        argument = {"tensor": torch.full((2, 3), float(value)), "in place": same.fill_(value)}.get(form, float(value))
        latents = torch.randn(3)
        if conditioning.changed({"x": latents, name: [argument]}, latents):
            found.append(step)
    assert found == jumps
