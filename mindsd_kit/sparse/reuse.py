"""Keeps what planning has learned about a layer for a few steps, where learning it is not cheap.

A layer's guidance branches denoise the same latents, so they share it, whichever of them runs first or at all.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch

from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.planning.request import Earlier
from mindsd_kit.sparse.schedule import Layer, Step

_ORDERINGS_PER_GENERATION = 12
# A layer that has gone dense is tried again after at least this many periods, and so rarely that it loses at most
# this share of the dense time to those tries.
_DENSE_PERIODS, _LOSS_TO_TRIES = 3, 0.01


class Cost(NamedTuple):
    """The time of a sparse call, as a share of a dense call's."""

    fixed: float
    per_work: float

    def at(self, work: float) -> float:
        return self.fixed + self.per_work * work

    def break_even(self) -> float:
        """The share of dense attention's work above which dense attention is faster."""
        return (1 - self.fixed) / self.per_work


class LayerMemory:
    """For the calls of one layer that have the same shapes and settings."""

    def __init__(self, step: Step, period: int, keeps_plans: bool, cost: Cost | None) -> None:
        self.earlier = Earlier()
        self.unread_work: torch.Tensor | None = None  # of the latest call, `[B, 2]`
        self._step, self._period, self._keeps_plans, self._cost = step, period, keeps_plans, cost
        self._dense_until: dict[int, int] = {}  # by sample: the step at which it is measured again

    def dense_samples(self) -> list[int]:
        """Those whose heads needed so much work that dense attention is faster."""
        return [sample for sample, until in self._dense_until.items() if self._step.number < until]

    def keep(self, plan: BlockPlan, work: torch.Tensor, with_orders: bool) -> None:
        self.unread_work = None if self._cost is None else work
        if _is_last(self._step) or not self._keeps_plans:
            return
        orders = self.earlier.orders
        if orders is None and with_orders and plan.query_order is not None and plan.key_order is not None:
            orders = plan.query_order.int(), plan.key_order.int()
        self.earlier = Earlier(orders, plan.thresholds, orders and plan.key_metric)

    def learn(self, work: list[list[int]]) -> None:
        """Takes the values of `unread_work`."""
        self.unread_work, forced = None, self.dense_samples()
        for sample, (computed, dense) in enumerate(work):
            loss = self._cost.at(computed / dense) - 1 if self._cost and dense else 0
            if loss > 0 and sample not in forced:
                periods = max(math.ceil(loss / _LOSS_TO_TRIES / self._period), _DENSE_PERIODS)
                self._dense_until[sample] = (self._step.number // self._period + periods) * self._period

    def advance(self, step: Step) -> None:
        if _is_last(step) or step.number // self._period != self._step.number // self._period:
            self.earlier = Earlier()
        self._step = step


def _is_last(step: Step) -> bool:
    """It keeps and uses nothing, so its start frees the memory before the VAE needs it, whoever runs the loop."""
    return step.number + 1 == step.total


class PlanMemory:
    """The entries of one run through a schedule."""

    def __init__(self) -> None:
        self.pass_token: torch.Tensor | None = None  # as `TokenLayout`'s
        self._step: Step | None = None
        self._entries: dict[tuple[Layer, Hashable], LayerMemory] = {}

    def begin_pass(self, step: Step | None) -> None:
        """Reads the work of the pass before, which is the only time that the host waits for planning."""
        with torch.inference_mode(False):
            self.pass_token = torch.empty(0, device="meta")
        before, self._step = self._step, step
        if step is None or before is None or step.number < before.number or step.total != before.total:
            self._entries.clear()
            return
        unread = [(entry, entry.unread_work) for entry in self._entries.values() if entry.unread_work is not None]
        for device in {work.device for _, work in unread}:
            here = [(entry, work) for entry, work in unread if work.device == device]
            values = iter(torch.cat([work for _, work in here]).tolist())
            for entry, work in here:
                entry.learn([next(values) for _ in range(len(work))])
        for entry in self._entries.values():
            entry.advance(step)

    def entry(self, layer: Layer, likeness: Hashable, reuse_steps: int | None, cost: Cost | None) -> LayerMemory | None:
        """None if nothing is to be kept. With a `cost`, a layer goes dense where that is faster."""
        if self._step is None or (reuse_steps == 1 and cost is None):
            return None
        if (key := (layer, likeness)) not in self._entries:
            self._entries[key] = LayerMemory(self._step, self.period(reuse_steps), reuse_steps != 1, cost)
        return self._entries[key]

    def period(self, reuse_steps: int | None) -> int:
        """For how many steps a plan is kept. Without `reuse_steps`, the length of the schedule decides."""
        return 1 if self._step is None else reuse_steps or max(self._step.total // _ORDERINGS_PER_GENERATION, 1)
