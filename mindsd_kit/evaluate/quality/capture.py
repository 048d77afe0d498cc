"""Real attention inputs, taken from a pipeline."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.dense.execute import padded_dense_attention
from mindsd_kit.kernels.dispatch import Route
from mindsd_kit.layout import TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.engine import SparseCall
from mindsd_kit.sparse.methods.table import plan_blocks
from mindsd_kit.sparse.planning.completion import execute_within

_STEPS, _LAYERS, _HEADS = 3, 4, 2  # taken from each generation


@dataclass(frozen=True)
class Capture:
    """One attention call, in BNSD."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    layout: TokenLayout
    scale: float
    step_before: "Capture | None" = None

    @staticmethod
    def of(call: SparseCall) -> tuple["Capture", torch.Tensor]:
        """A few heads of the first sample, and their numbers."""
        heads = torch.tensor(sorted(middles(call.q.shape[1], _HEADS)))
        shared = heads // (call.q.shape[1] // call.k.shape[1])
        key_mask, protect = (None if mask is None else mask[:1] for mask in (call.layout.key_mask, call.layout.protect))
        layout = TokenLayout(call.layout.spans, key_mask, protect)
        return Capture(call.q[:1, heads], call.k[:1, shared], call.v[:1, shared], layout, call.scale), heads

    def to(self, device: torch.device, dtype: torch.dtype) -> "Capture":
        return replace(self, q=self.q.to(device, dtype), k=self.k.to(device, dtype), v=self.v.to(device, dtype))

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        return padded_dense_attention(self.q, self.k, self.v, self.scale, self.layout.key_mask)

    def plan(self, method: str, sparsity: float, options: Any = None, **more: Any) -> BlockPlan:
        return plan_blocks(method, self.q, self.k, self.layout, sparsity, options, self.scale, v=self.v, **more)

    def attend(self, plan: BlockPlan) -> torch.Tensor:
        return execute(self.q, self.k, self.v, plan, self.scale, "auto")[0]

    def row_errors(self, out: torch.Tensor) -> torch.Tensor:
        """`[heads, real rows]`: the squared error of each row, over the head's mean squared row."""
        real = slice(None) if self.layout.key_mask is None else self.layout.key_mask[0]
        ours, dense = (x[0][:, real].float() for x in (out, self.dense))
        return (ours - dense).square().sum(dim=2) / dense.square().sum(dim=2).mean(dim=1, keepdim=True)

    def judge(self, plan: BlockPlan, limit: float | None = None) -> tuple[list[float], ...]:
        """By head: the relative error, that of its worst thousandth of the rows, and any estimate. Then the work."""
        grid = self.layout.first_grid()[1]
        out, plan = execute_within(limit, self.q, self.k, self.v, plan, self.scale, "auto", Route(), grid)
        rows = self.row_errors(out)
        worst = rows.topk(math.ceil(rows.shape[1] / 1000)).values
        errors, tails = (x.mean(dim=1).sqrt().tolist() for x in (rows, worst))
        return errors, tails, [] if plan.error is None else plan.error[0].tolist(), [self.work(plan)]

    def errors(self, plan: BlockPlan) -> list[float]:
        return self.judge(plan)[0]

    def work(self, plan: BlockPlan) -> float:
        computed, dense = plan.work(self.q, self.k).tolist()
        return computed / dense


def from_pipeline(runner: Runner, calls: Sequence[PipelineCall]) -> list[Capture]:
    """A few heads, of layers and steps spread over exact generations."""
    captures = []
    for call in calls:
        latest: dict[tuple[object, int], Capture] = {}
        with runner.patched(Config(method="rainfusion", sparsity=0, min_tokens=0)) as engine:
            engine.listener = functools.partial(_note, latest)
            runner.generate(call)
        captures += [capture for capture in latest.values() if capture.step_before is not None]
    if not captures:
        raise ArgumentError("the pipeline made no sparse call in two steps running; ask for --steps 2 or more")
    return captures


def middles(total: int, count: int) -> set[int]:
    return {(2 * index + 1) * total // (2 * count) for index in range(count)}


def _note(kept: dict[tuple[object, int], Capture], call: SparseCall) -> None:
    """Keep the first guidance branch at the chosen steps, and at the step before each."""
    layer, step = call.layer, call.step
    if step is None or layer.number not in middles(layer.total or 1, _LAYERS) or (layer, step.number) in kept:
        return
    chosen = middles(step.total, _STEPS)
    if step.number in chosen or step.number + 1 in chosen:
        before = kept.get((layer, step.number - 1)) if step.number in chosen else None
        kept[layer, step.number] = replace(Capture.of(call)[0], step_before=before)
