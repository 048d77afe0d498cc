"""Under `ulysses` and an error limit, deals heads out to the ranks by their last measured work."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from mindsd_kit.config import Config
from mindsd_kit.parallel.dealing import busiest, deal
from mindsd_kit.patching.features.feature import Feature
from mindsd_kit.patching.passes import Pass
from mindsd_kit.sparse.engine import SparseCall
from mindsd_kit.sparse.schedule import Layer

_DEALS_PER_GENERATION = 12  # as often as token orders expire, which a new deal would otherwise cut short
_WORTH_A_DEAL = 0.02


@dataclass
class _Table:
    """Of one window. Each starts in plain order, so that a result does not depend on the generation before."""

    period: int | None = None
    kept_blocks: dict[int, tuple[torch.Tensor, int]] = field(default_factory=dict)  # by layer: of each head, and of all
    hands: dict[int, np.ndarray] = field(default_factory=dict)
    deals: dict[int, torch.Tensor] = field(default_factory=dict)


class EvenLoad(Feature):
    @classmethod
    def wanted(cls, config: Config) -> bool:
        limits = [config.max_error, *(rule.max_error for rule in config.rules)]
        return config.ulysses > 1 and any(limit is not None for limit in limits)

    def begin_pass(self, current: Pass) -> None:
        exchange, engine = self.patched.exchange, current.generation.engine
        assert exchange is not None
        table = current.generation.memory.setdefault(self, _Table())
        exchange.deals = table.deals
        if current.step is None or current.traced:
            return
        period = current.step.number // max(current.step.total // _DEALS_PER_GENERATION, 1)
        if table.period not in (None, period):
            self._deal(table, current)
        table.period = period
        engine.listener = functools.partial(_measure, table, engine.listener)

    def _deal(self, table: _Table, current: Pass) -> None:
        assert self.patched.exchange is not None
        group, measured, table.kept_blocks = self.patched.exchange.group, table.kept_blocks, {}
        counts = torch.stack([count for count, _ in measured.values()]).cpu().numpy() if measured else ()
        own = {layer: count / blocks for (layer, (_, blocks)), count in zip(measured.items(), counts, strict=True)}
        by_rank = group.gather_objects(own)
        for layer, example in {layer: work for rank in by_rank for layer, work in rank.items()}.items():
            heads = group.size * len(example)
            before, work = table.hands.get(layer, np.arange(heads).reshape(group.size, -1)), np.empty(heads)
            work[before] = [rank.get(layer, np.ones(len(example))) for rank in by_rank]  # The others ran dense.
            after = deal(work, group.size)
            if busiest(work, after) < busiest(work, before) - _WORTH_A_DEAL:
                table.hands[layer], order = after, after.ravel()
                table.deals[layer] = torch.from_numpy(np.stack([order, order.argsort()]))
                current.generation.engine.forget(Layer(self.patched.name, layer, self.patched.layer_count))


def _measure(table: _Table, listener: Callable[[SparseCall], None] | None, call: SparseCall) -> None:
    mask = call.plan.block_mask.expand(-1, call.q.shape[1], -1, -1)
    table.kept_blocks[call.layer.number] = mask.sum(dim=(0, 2, 3)), mask[:, 0].numel()
    if listener is not None:
        listener(call)
