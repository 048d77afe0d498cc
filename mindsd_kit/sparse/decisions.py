"""What the device's profile has decided for one generation. It holds to its end, and on all ranks."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch

from mindsd_kit.config import Config
from mindsd_kit.kernels import profile
from mindsd_kit.kernels.dense import sdpa_path
from mindsd_kit.kernels.dense.execute import Takeover, choose_takeover
from mindsd_kit.kernels.profile.records import SHORTEST, CallClass, DensePath
from mindsd_kit.sparse.payoff import Verdict, judge
from mindsd_kit.sparse.schedule import Layer, Settings

Decision = TypeVar("Decision")


class Ranks(Protocol):
    def gather_objects(self, value: object) -> list[Any]: ...


class Decisions:
    """`dense` is the user's dense path, or None for SDPA."""

    def __init__(self, config: Config) -> None:
        self._precision, self._backend = config.precision, config.backend
        self.may_go_dense = config.min_tokens == config.backend == "auto"  # What the user wrote is never overruled.
        self.ranks: Ranks | None = None  # that share the passes, and so make the same calls
        self._made: dict[Hashable, Any] = {}
        self._asked: Hashable = None
        self._dense: set[Hashable] = set()

    def is_known_dense(self, layer: Layer, tokens: float, settings: Settings) -> bool:
        """Before Q is known, whether such a call has been measured to lose. It then need not be intercepted at all."""
        self._asked = layer.model, tokens, repr(settings)
        return self._asked in self._dense and tokens < math.inf

    def remember_dense(self) -> None:
        """Of the call that `is_known_dense` was last asked about."""
        self._dense.add(self._asked)

    def is_timed(self, device: torch.device) -> bool:
        return self.may_go_dense and self._once(device, SHORTEST, lambda: profile.has_timings(device))

    def sparse(
        self, q: torch.Tensor, is_padded: bool, dense: DensePath | None, settings: Settings, period: int
    ) -> Verdict:
        # Ranks may later differ in which layers go dense, so they settle the takeover now, while they are in step.
        takeover = self.takeover(q, is_padded, dense)
        call, tokens = CallClass.of(self._backend, q, is_padded, dense or sdpa_path(q.device)), q.shape[2]
        arguments = call, tokens, settings, self._precision, period, takeover.share if takeover else 1
        return self._once((call, tokens, repr(settings), period), tokens, lambda: judge(*arguments))

    def takeover(self, q: torch.Tensor, is_padded: bool, dense: DensePath | None) -> Takeover | None:
        """Only `precision: 8bit` takes a call from an attention back end that the user chose."""
        precision, backend = self._precision, self._backend
        if precision != "8bit" and (dense or (precision == "full" and not is_padded and backend != "triton")):
            return None
        key = q.shape[1:], q.dtype, q.device, is_padded, dense, torch.is_grad_enabled() and q.requires_grad
        return self._once(key, q.shape[2], lambda: choose_takeover(precision, backend, q, q, q, is_padded, dense))

    def _once(self, key: Hashable, tokens: int, decide: Callable[[], Decision]) -> Decision:
        """All ranks follow the first one, even where they do not share its file."""
        if key not in self._made:
            own = decide()
            self._made[key] = self.ranks.gather_objects(own)[0] if self.ranks and tokens >= SHORTEST else own
        decision: Decision = self._made[key]
        return decision
