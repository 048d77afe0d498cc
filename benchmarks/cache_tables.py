"""The step caches beside their peers, on the demo model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from benchmarks import cached_step, caches
from mindsd_kit.cli.console import say
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.evaluate.wording import counted, table
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.loading.spec import MAX_SEED
from mindsd_kit.sparse.schedule import MIN_STEPS_TO_CACHE

# The cache's settings were chosen on other prompts and seeds. Keep it so.
DEMO_PROMPTS = (
    "a blue triangle moving up",
    "a purple circle moving down",
    "a white circle moving right",
    "a green square moving left",
    "a red triangle moving left",
)
DEMO_SEED, DEMO_STEPS = 730_511, 50


def demo_calls(call: PipelineCall, prompt: str | None, steps: int | None) -> list[PipelineCall]:
    """`call` on the usual schedule of large models, and with the held-out prompts unless the user gave one."""
    arguments = {**call.arguments, "num_inference_steps": steps or DEMO_STEPS}
    if prompt is not None:
        return [PipelineCall(arguments, call.seed)]
    return [
        PipelineCall({**arguments, "prompt": each}, (call.seed + offset) % (MAX_SEED + 1))
        for offset, each in enumerate(DEMO_PROMPTS, DEMO_SEED)
    ]


def study_caches(runner: Runner, calls: Sequence[PipelineCall]) -> tuple[list[str], dict[str, Any] | None]:
    """The tables, and their data."""
    steps = calls[0].arguments.get("num_inference_steps")
    if steps is not None and steps < MIN_STEPS_TO_CACHE:
        return [f"The step caches were left out, since they need --steps {MIN_STEPS_TO_CACHE} or more"], None
    result = caches.measure(runner, calls, say)
    say("Timing a cached step at real width")
    cost = cached_step.measure(runner.device, runner.models[0].dtype, runner.clock)
    data = {**dataclasses.asdict(result), "step_cost": {**dataclasses.asdict(cost), "share": cost.share}}
    heading = f"Step caches, {steps or 'the usual'} steps, over {counted(len(calls), 'generation')}"
    return [f"{heading}\n{_generations(result)}", _cost(cost)], data


def _generations(result: caches.Caches) -> str:
    rows = [
        (
            each.config,
            f"{each.passes:.0%}",
            f"{each.speed_up:.2f}×",
            f"{each.psnr:.1f} dB",
            f"{each.lowest_psnr:.1f} dB",
        )
        for each in (*result.ours, *(trial for rival in result.rivals for trial in rival.trials))
    ]
    ours, lines = result.ours[0], [table([("config", "full passes", "speed-up", "PSNR", "lowest"), *rows])]
    for rival in result.rivals:
        if rival.psnr is None:
            lines.append(f"No trial of {rival.name} was as slow as {ours.speed_up:.2f}×")
        else:
            lead = f"replay's lead is {ours.psnr - rival.psnr:.1f} dB"
            lines.append(f"At {ours.speed_up:.2f}×, {rival.name} has {rival.psnr:.1f} dB; {lead}")
    return "\n".join([*lines, *result.notes])


def _cost(cost: cached_step.StepCost) -> str:
    return (
        f"A cached step with its replay costs {cost.share:.1%} of a computed one ({cost.cached_seconds:.3f} s and "
        f"{cost.computed_seconds:.2f} s),\nat the size of Wan 2.1 1.3B, with random weights and {cost.tokens:,} tokens"
    )


if __name__ == "__main__":
    tables, _ = study_caches(Runner(load_demo_pipeline()), demo_calls(PipelineCall({}, 0), None, None))
    print(*tables, sep="\n\n")
