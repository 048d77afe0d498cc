"""Runs the parts of the quality benchmark."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from mindsd_kit.evaluate.quality import capture, clips, curves, limits
from mindsd_kit.evaluate.quality.limits import EightBits, Held
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.generation.pipeline_call import PipelineCall

ON_ATTENTION = ("methods", "limits", "8bit")
MEASURES = (*ON_ATTENTION, "generations")
DEMO_PROMPTS = ("a red circle moving right", "a yellow triangle moving down", "a blue square moving left")
FEW_STEPS = 4


@dataclass(frozen=True)
class Attention:
    """The methods on calls captured from one source."""

    source: str
    tokens: int
    heads: int
    points: list[curves.CurvePoint]
    limits: list[Held]
    eight_bits: EightBits | None


@dataclass
class Results:
    attention: list[Attention] = field(default_factory=list)
    generations: dict[str, list[clips.ClipScore]] = field(default_factory=dict)  # by schedule


@dataclass(frozen=True)
class Study:
    """Takes the `wanted` measures on each source that it is given."""

    wanted: Collection[str]
    repeats: int
    say: Callable[[str], None]
    results: Results = field(default_factory=Results)

    def on_attention(self, source: str, captures: list[capture.Capture]) -> Attention:
        self.say(f"Measuring {len(captures)} calls of {source}")
        result = Attention(
            source,
            max(each.q.shape[2] for each in captures),
            sum(each.q.shape[1] for each in captures),
            curves.measure(captures, self.repeats) if "methods" in self.wanted else [],
            [limits.measure(captures, limit) for limit in limits.LIMITS] if "limits" in self.wanted else [],
            limits.measure_eight_bits(captures) if "8bit" in self.wanted else None,
        )
        self.results.attention.append(result)
        return result

    def on_pipeline(self, name: str, runner: Runner, calls: Sequence[PipelineCall]) -> None:
        with runner.borrowed():
            self.say(f"Capturing attention from {name}")
            captures = capture.from_pipeline(runner, calls)
            points = self.on_attention(name, captures).points
            if "generations" in self.wanted:
                self._generations(runner, calls, points or curves.measure(captures, self.repeats))

    def _generations(self, runner: Runner, calls: Sequence[PipelineCall], points: list[curves.CurvePoint]) -> None:
        self.say("Generating under each config")
        configs, steps = clips.contenders(points), calls[0].arguments.get("num_inference_steps")
        self.results.generations[f"{steps or 'its usual'} steps"] = clips.measure(runner, calls, configs)
        if steps != FEW_STEPS:
            few = [replace(call, arguments={**call.arguments, "num_inference_steps": FEW_STEPS}) for call in calls]
            self.results.generations[f"{FEW_STEPS} steps"] = clips.measure(runner, few, configs)
