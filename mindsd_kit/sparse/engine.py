"""The dense-or-sparse choice, shared by `SparseAttention` and the patcher."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import FallbackError
from mindsd_kit.kernels.attention.kernels import choose_attention, traits_for, working_precision
from mindsd_kit.kernels.attention.traits import Traits
from mindsd_kit.kernels.dense import sdpa_path
from mindsd_kit.kernels.dense.execute import padded_dense_attention
from mindsd_kit.kernels.dense.timing import whole_plan
from mindsd_kit.kernels.dispatch import KernelFault, Route, announce_fallback, refuse_reference
from mindsd_kit.kernels.profile.records import DensePath
from mindsd_kit.layout import TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse import schedule
from mindsd_kit.sparse.decisions import Decisions
from mindsd_kit.sparse.methods.table import METHODS
from mindsd_kit.sparse.planning.completion import execute_within
from mindsd_kit.sparse.report import Report, Tally
from mindsd_kit.sparse.reuse import PlanMemory
from mindsd_kit.sparse.schedule import Layer, Settings, Step
from mindsd_kit.sparse.sparse_call import Means, attend_sparsely

logger = logging.getLogger("mindsd_kit")

TOO_MUCH_WORK = "its heads need so much work that dense attention is faster"
DENSE_IS_FASTER = "dense attention was measured to be faster on this device"


class SparseCall(NamedTuple):
    """What a listener is shown after each sparse call. Tensors are BNSD."""

    layer: Layer
    step: Step | None
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    layout: TokenLayout
    scale: float
    plan: BlockPlan
    out: torch.Tensor


class Engine:
    """Holds the step and the counts of a generation. A patch makes one for each, so no two threads share one.

    Where a method returns None, the call has been counted as dense, and the caller runs its own kernel.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.step: Step | None = None
        self.window = 0
        self.listener: Callable[[SparseCall], None] | None = None
        self.activity: Counter[Hashable] = Counter()  # calls by kind, never reset, so that passes can be told apart
        self.decisions = Decisions(config)
        self._tally, self._memory = Tally(), PlanMemory()
        self._max_error = config.max_error  # of the call that `settings` was last asked about

    def begin_pass(self, step: Step | None, window: int) -> None:
        """Called once before each forward pass. It is the one place where the engine may read from the device."""
        if window != self.window:
            self._memory = PlanMemory()
        self.step, self.window = step, window
        self._memory.begin_pass(step)
        if step is not None:
            self._tally.steps.setdefault((window, step.number), None)

    def count_pass(self) -> None:
        self._tally.passes += 1

    def count_cached(self, passes: int, calls: int) -> None:
        """The passes and attention calls that a cache has saved. If none, the step counts as computed from now on."""
        assert self.step is not None
        tally, key = self._tally, (self.window, self.step.number)
        tally.cached_passes += passes
        tally.cached_calls += calls
        tally.steps[key] = passes > 0 and tally.steps[key] is not False

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For calls that another rank also makes, and counts."""
        tally = self._tally
        self._tally = Tally(steps=tally.steps, notes=tally.notes, rules_used=tally.rules_used, warned=True)
        try:
            yield
        finally:
            self._tally = tally

    def end_generation(self) -> None:
        """Frees what was kept between steps. The report stays."""
        self._warn_if_nothing_was_sparse()
        self._memory, self.decisions = PlanMemory(), Decisions(self.config)

    def set_step(self, i: int, total: int) -> None:
        """Take the step from the user, who may begin another generation with it."""
        step = schedule.read_step(i, total)
        if schedule.starts_over(self.step, step):
            self.end_generation()
            self._tally = Tally()
        self.begin_pass(step, 0)

    def report(self) -> Report:
        if self._in_last_step():  # Without a layer count, this is the first sign that the generation is over.
            self._warn_if_nothing_was_sparse()
        return self._tally.report(self.config)

    def settings(self, layer: Layer, tokens: float, device: torch.device | None) -> Settings | None:
        """What the config asks for, which is known before Q, K and V are. `tokens` may be an upper bound."""
        if self.step is None and schedule.uses_steps(self.config):
            self.note(schedule.UNKNOWN_STEP)
        rules = dict(schedule.matching_rules(self.config, layer, self.step))
        self._tally.rules_used.update(rules)
        settings = schedule.apply_rules(self.config, list(rules.values()))
        self._max_error = settings.max_error
        if settings.method == "dense":
            self._count_dense(layer, "method: dense")
        elif tokens < (needed := self._least_tokens(settings, tokens, device)):
            self._count_too_short(layer, int(tokens), needed)
        elif key := schedule.dense_key(self.config, layer, self.step):
            self._count_dense(layer, key)
        elif self.decisions.is_known_dense(layer, tokens, settings):
            self._count_dense(layer, DENSE_IS_FASTER)
        else:
            return settings
        return None

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layout: TokenLayout,
        layer: Layer,
        settings: Settings,
        scale: float,
        dense: DensePath | None = None,
    ) -> torch.Tensor | None:
        """Sparse attention on BNSD tensors, unless it would not gain on `dense`, which by default is SDPA."""
        steps = settings.options.get("reuse_steps")  # A registered method may mean anything by it.
        period = self._memory.period(steps if isinstance(steps, int) else None)
        verdict = self.decisions.sparse(q, layout.key_mask is not None, dense, settings, period)
        precision = self._precision(verdict.precision, q, k, v)
        kernel, fallback = choose_attention(self.config.backend, q, k, v, precision)
        if fallback and q.device.type != "cpu":  # Plain torch would lose to an accelerator's fused dense kernel.
            self._give_up(layer, fallback)
            return None
        if fallback:
            self.note_fallback(fallback)
        traits = traits_for(kernel.backend, q.device, q.dtype, layout.length, precision)
        if verdict.note:
            self.note(verdict.note)
        pays, cost = (verdict.pays, verdict.cost) if self.decisions.may_go_dense else (None, None)
        if layout.length < (needed := self._min_tokens(traits, settings, is_timed=pays is not None)):
            self._count_too_short(layer, layout.length, needed)
            return None
        if pays is False:
            self.decisions.remember_dense()
            self._count_dense(layer, DENSE_IS_FASTER)
            return None
        launch, settings = verdict.launch * (precision == verdict.precision), verdict.applied_to(settings)
        means = Means(self._route(q), kernel.backend, traits, precision, launch, cost)
        try:
            outcome = attend_sparsely(q, k, v, layout, scale, layer, settings, means, self._memory)
        except KernelFault as fault:
            if self.config.backend != "auto":
                raise
            self._give_up(layer, fault.fallback)
            return None
        if outcome is None:
            self._count_dense(layer, TOO_MUCH_WORK)
            return None
        out, plan, work, is_fresh = outcome
        self._tally.add_sparse(kernel.backend, work, layer, plan.error)
        self._tally.precisions[precision] += 1
        self.activity["sparse", settings.method, settings.sparsity, settings.max_error, is_fresh] += 1
        if self.listener is not None:
            self.listener(SparseCall(layer, self.step, q, k, v, layout, scale, plan, out))
        return out

    def attend_dense(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        key_mask: torch.Tensor | None,
        scale: float,
        dense: DensePath | None = None,
    ) -> torch.Tensor | None:
        """Self-attention that has been counted as dense, where we do better than the caller's own kernel."""
        takeover, options = self.decisions.takeover(q, key_mask is not None, dense), self.dense_options()
        if takeover is None or self._precision(takeover.precision, q, k, v) != takeover.precision:
            return padded_dense_attention(q, k, v, scale, key_mask, **options) if q.device.type == "npu" else None
        if takeover.share != 1:
            self.note(
                f"measured for {q.shape[2]:,} tokens: a dense call on our kernel ({takeover.precision}) takes "
                f"{takeover.share:.0%} of the time of {(dense or sdpa_path(q.device)).name}"
            )
        self._tally.precisions[takeover.precision] += 1
        if takeover.precision == "full" or self._max_error is None or q.shape[2] != k.shape[2]:
            options |= {"backend": self.config.backend, "precision": self.config.precision}
            chosen = takeover if v.shape[3] == q.shape[3] else None  # Only that has been timed.
            return padded_dense_attention(q, k, v, scale, key_mask, takeover=chosen, **options)
        try:  # Rounding alone can take a head past the limit.
            plan = whole_plan(q, k, None if key_mask is None else key_mask[:, None, None], "8bit", takeover.launch)
            kernel = choose_attention(self.config.backend, q, k, v, "8bit").kernel
            return execute_within(self._max_error, q, k, v, plan, scale, kernel.backend, self._route(q))[0]
        except KernelFault as fault:
            if self.config.backend != "auto":
                raise
            self.note_fallback(fault.fallback)
            return None

    def fall_back(self, layer: Layer, reason: str) -> None:
        """Count a dense call that the config did not ask for."""
        self._refuse_if_strict(f"layer {layer.number} of {layer.model}: {reason}")
        self._count_dense(layer, reason)

    def note_fallback(self, reason: str) -> None:
        """Record that a kernel could not be used."""
        self._refuse_if_strict(reason)
        announce_fallback(reason)
        self._tally.notes[reason] = None

    def note(self, text: str) -> None:
        self._tally.notes[text] = None

    def cannot(self, text: str) -> None:
        """Something that the config asks for is not being done."""
        self._refuse_if_strict(text)
        self.note(text)

    def dense_options(self) -> dict[str, Any]:
        """How `dense_attention` is to run this engine's dense calls."""
        return {
            "backend": "reference" if self.config.backend == "reference" else "auto",
            "on_fallback": self.note_fallback,
        }

    def _precision(self, chosen: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
        return chosen if chosen == "full" else working_precision(self.config.precision, self.config.backend, q, k, v)

    def _route(self, q: torch.Tensor) -> Route:
        return Route(self.config.backend, self.note_fallback if q.is_cpu else refuse_reference)

    def _give_up(self, layer: Layer, reason: str) -> None:
        self.note_fallback(reason)
        self._count_dense(layer, reason)

    def _in_last_step(self) -> bool:
        return self.step is None or self.step.number + 1 == self.step.total

    def _least_tokens(self, settings: Settings, tokens: float, device: torch.device | None) -> int:
        """Before Q is known. On a CPU that has been calibrated, shorter calls may pay than on one that has not."""
        traits = traits_for(self.config.backend, device, None, tokens)
        needed = self._min_tokens(traits, settings, is_timed=False)
        if traits.min_tokens <= tokens < needed and device is not None and self.decisions.is_timed(device):
            return traits.min_tokens
        return needed

    def _min_tokens(self, traits: Traits, settings: Settings, is_timed: bool) -> int:
        if self.config.min_tokens != "auto":
            return self.config.min_tokens
        is_ranked = settings.max_error is not None or METHODS[settings.method].uses_block_stats
        return traits.min_ranked_tokens if is_ranked and not is_timed else traits.min_tokens

    def _refuse_if_strict(self, reason: str) -> None:
        if self.config.strict:
            raise FallbackError(f"a call would fall back ({reason}). Set `strict: false` to allow it")

    def _count_too_short(self, layer: Layer, tokens: int, needed: int) -> None:
        self._tally.longest_too_short = max(self._tally.longest_too_short, (tokens, needed))
        self._count_dense(layer, "min_tokens")

    def _count_dense(self, layer: Layer, reason: str) -> None:
        self._tally.dense_calls[reason] += 1
        self.activity["dense"] += 1
        if layer.number + 1 == layer.total and self._in_last_step():
            self._warn_if_nothing_was_sparse()

    def _warn_if_nothing_was_sparse(self) -> None:
        tally, config = self._tally, self.config
        if not tally.dense_calls or tally.backends or tally.warned or any(tally.steps.values()):
            return
        if config.method == "dense" and set(tally.dense_calls) == {"method: dense"}:
            return  # That is what was asked for.
        tally.warned = True
        reasons = tally.report(config).why_dense()
        can_cache = config.cache is None and (self.step is None or self.step.total >= schedule.MIN_STEPS_TO_CACHE)
        if tally.dense_calls.keys() & {"min_tokens", DENSE_IS_FASTER} and can_cache:
            reasons += '; for a sequence this short, patch(pipe, "turbo") gains from its step cache instead'
        logger.warning("mindsd-kit ran no sparse attention in this generation, because of: %s", reasons)
