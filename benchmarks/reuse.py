"""What it costs in error to keep orders and budgets between steps, and to share them between guidance branches."""

import contextlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mindsd_kit.config import load_config
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.quality.capture import Capture
from mindsd_kit.evaluate.quality.study import DEMO_PROMPTS
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.evaluate.wording import table
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.patching import upstream
from mindsd_kit.sparse.engine import SparseCall

MAX_ERROR = 0.05
_SPARSITY = 0.95  # so high that the budget decides
_PERIODS = (1, 2, 4)


@dataclass(frozen=True)
class Kept:
    """Over a few heads of every sparse call of one guidance branch."""

    reuse_steps: int
    branch: int  # from 1, in the order in which they run
    error: float  # the mean
    estimate: float
    worst: float
    within: float  # the share of heads within 1.1 times the limit
    work: float


def measure(runner: Runner, calls: Sequence[PipelineCall], add_blank_branch: bool) -> list[Kept]:
    """The demo model has no guidance. For it, `add_blank_branch` repeats each pass without the text."""
    with contextlib.ExitStack() as stack:
        if add_blank_branch:
            stack.enter_context(upstream.around_calls(runner.models[0], _also_without_text))
        return [kept for period in _PERIODS for kept in _with_period(runner, calls, period)]


def _also_without_text(forward: Any) -> Any:
    result, (latents, timestep, text) = forward(), forward.args
    forward.func(latents, timestep, torch.zeros_like(text), **forward.keywords)
    return result


def _with_period(runner: Runner, calls: Sequence[PipelineCall], period: int) -> list[Kept]:
    seen: Counter[object] = Counter()
    by_branch: dict[int, list[tuple[float, float, float]]] = defaultdict(list)

    def note(call: SparseCall) -> None:
        assert call.plan.error is not None
        seen[call.layer, call.step] += 1
        capture, heads = Capture.of(call)
        computed, dense = call.plan.work(call.q, call.k).tolist()
        errors = capture.row_errors(call.out[:1, heads]).mean(dim=1).sqrt().tolist()
        pairs = zip(errors, call.plan.error[0, heads].tolist(), strict=True)
        by_branch[seen[call.layer, call.step]] += [(*pair, computed / dense) for pair in pairs]

    keys = {"method": "adaptive", "sparsity": _SPARSITY, "max_error": MAX_ERROR, "min_tokens": 0}
    for call in calls:
        seen.clear()
        with runner.patched(load_config("balanced", options={"reuse_steps": period}, **keys)) as engine:
            engine.listener = note
            runner.generate(call)
    results = []
    for branch, heads in by_branch.items():
        error, estimate, work = map(statistics.fmean, zip(*heads, strict=True))
        within = statistics.fmean(head[0] <= 1.1 * MAX_ERROR for head in heads)
        results.append(Kept(period, branch, error, estimate, max(heads)[0], within, work))
    return results


def as_table(results: list[Kept]) -> str:
    heading = ("reuse_steps", "branch", "error", "estimate", "worst head", "heads within 1.1×", "work")
    rows = [
        (
            *map(str, (kept.reuse_steps, kept.branch)),
            *(f"{error:.3f}" for error in (kept.error, kept.estimate)),
            f"{kept.worst / MAX_ERROR:.2f}×",
            *(f"{share:.1%}" for share in (kept.within, kept.work)),
        )
        for kept in results
    ]
    return table([heading, *rows])


@torch.no_grad()
def main() -> None:
    runner = Runner(load_demo_pipeline())
    calls = [PipelineCall.read(runner.pipe, {"prompt": prompt}, seed) for seed, prompt in enumerate(DEMO_PROMPTS)]
    print(as_table(measure(runner, calls, add_blank_branch=True)))


if __name__ == "__main__":
    main()
