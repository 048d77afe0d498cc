"""Whether sparse attention pays for a class of call, from the device's profile. docs/calibrate.md has the rules."""

import functools
import json
import math
from typing import NamedTuple

import torch

from mindsd_kit.kernels import profile
from mindsd_kit.kernels.attention.kernels import traits_for
from mindsd_kit.kernels.dense.timing import NEAR_TIE, dense_run, kernel_timing, most_heads, sparse_precision
from mindsd_kit.kernels.dispatch import KernelFault, Route, refuse_reference
from mindsd_kit.kernels.profile import clock
from mindsd_kit.kernels.profile.records import CallClass, KernelTiming, PlanningTiming
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse.methods.table import BUILT_IN
from mindsd_kit.sparse.reuse import Cost, PlanMemory
from mindsd_kit.sparse.schedule import Layer, Settings, Step
from mindsd_kit.sparse.sparse_call import Means, attend_sparsely

_POOLED_WORK = 0.03  # of the pooled keys that stand in for skipped blocks
# What an error limit is expected to add to the work: at 0.1, and in proportion at others; and in the window order,
# which errs about three times as much. A layer that needs still more goes dense once that is known.
_LIMIT_WORK, _LIMIT_WORK_IN_WINDOWS = 0.1, 0.5
_WORTH_A_TRY = 0.85  # of the dense time. Under a limit the work is a guess, and a wrong one costs a slow call.
# Planning's launches take the host as long for one head as for all. So it is timed on heads that take the dense path
# this long, or else a call with many heads would be charged for those launches several times over.
_PLANNING_SECONDS = 0.25
_LEAST_SHRINK = 0.6  # Planning's share falls with the length, but parts of it are quadratic too.


class Verdict(NamedTuple):
    """How the sparse calls of one class and one set of settings are to run."""

    precision: str
    launch: int = 0
    uses_windows: bool = False
    cost: Cost | None = None  # None if the kernel has not been timed
    pays: bool | None = None  # None if the timings do not tell
    note: str = ""  # for the report

    def applied_to(self, settings: Settings) -> Settings:
        return in_window_order(settings) if self.uses_windows else settings


def judge(
    call: CallClass, tokens: int, settings: Settings, precision: str, period: int = 1, dense_share: float = 1
) -> Verdict:
    """A plan is kept for `period` steps. `dense_share` is the time of a dense call, where our kernel takes it over."""
    if call.tokens < traits_for(call.backend, call.device, call.dtype, tokens).min_tokens:
        return Verdict("full" if precision == "auto" else precision)
    precision = sparse_precision(precision, call)
    if (kernel := kernel_timing(call, precision)) is None:
        return Verdict(precision)

    def in_order(is_window: bool) -> Verdict:
        verdict = Verdict(precision, kernel.launch, is_window)
        planning = planning_timing(call, kernel, precision, verdict.applied_to(settings))
        fixed = 0 if planning is None else (planning.anew + (period - 1) * planning.kept) / period
        cost = cost_of(kernel, fixed, tokens, dense_share)
        most = NEAR_TIE if settings.max_error is None else _WORTH_A_TRY
        pays = cost.at(expected_work(verdict.applied_to(settings))) <= most
        return verdict._replace(cost=cost, pays=None if pays and planning is None else pays)

    verdict = in_order(False)
    # The window order errs more, so it never replaces an order by content that beats dense attention.
    if verdict.pays is False and may_use_windows(settings) and (cheaper := in_order(True)).pays:
        verdict = cheaper
    return verdict._replace(note=_describe(call, tokens, kernel, verdict, settings.method))


def cost_of(kernel: KernelTiming, planning_share: float, tokens: int, dense_share: float = 1) -> Cost:
    fixed = planning_share * max(kernel.timed_tokens / tokens, _LEAST_SHRINK)
    return Cost(fixed / dense_share, kernel.per_work / dense_share)


def may_use_windows(settings: Settings) -> bool:
    """Whether the order of the tokens is left to the device."""
    return settings.method == "auto" and all(settings.options.get(key) is None for key in ("order", "reuse_steps"))


def in_window_order(settings: Settings) -> Settings:
    return settings._replace(options={**settings.options, "order": "window"})


def expected_work(settings: Settings) -> float:
    """As a share of dense attention's."""
    if settings.max_error is None:
        added = 0.0
    elif settings.options.get("order") == "window":
        added = _LIMIT_WORK_IN_WINDOWS
    else:
        added = _LIMIT_WORK * 0.1 / max(settings.max_error, 0.025)
    return min(1 - settings.sparsity + _POOLED_WORK + added, 1)


def planning_timing(call: CallClass, kernel: KernelTiming, precision: str, settings: Settings) -> PlanningTiming | None:
    """Settings that differ only in their numbers share one."""
    if settings.method not in BUILT_IN:  # A user's generator may know only its own model's grid and heads.
        return None
    method = "adaptive" if settings.method == "auto" else settings.method
    typical = Settings(method, settings.options, 0.8, None if settings.max_error is None else 0.1)
    options = [f"{key}: {json.dumps(value)}" for key, value in sorted(settings.options.items())]
    limit = "no limit" if settings.max_error is None else "error limit"
    subject = f"{method} ({', '.join([*options, limit, precision])}) on the {call.backend} back end"
    measure = functools.partial(_measure, call, kernel, precision, typical)
    try:
        return profile.timing(call, subject, PlanningTiming, measure)
    except KernelFault:
        return None  # The call itself will meet the fault, and go dense.


def _measure(call: CallClass, kernel: KernelTiming, precision: str, settings: Settings) -> PlanningTiming:
    tokens = kernel.timed_tokens
    heads = max(int(_PLANNING_SECONDS / kernel.seconds_for(tokens, 1)), kernel.timed_heads)
    q, k, v, real = call.inputs(tokens, min(heads, most_heads(call, tokens)))
    layout = TokenLayout((Span.of_grid((tokens // 256, 16, 16)),), real)
    traits = traits_for(call.backend, call.device, call.dtype, tokens, precision)
    means = Means(Route("auto", refuse_reference), call.backend, traits, precision, kernel.launch)
    lasting = _new_memory()

    def attend(memory: PlanMemory | None = None) -> torch.Tensor:
        inputs = q, k, v, layout, q.shape[3] ** -0.5, Layer("", 0, None)
        outcome = attend_sparsely(*inputs, settings, means, memory or _new_memory())
        assert outcome is not None
        return outcome.work

    works = [attend(lasting).tolist() for _ in range(2)]
    race = clock.race(q.device, dense_run(call, q, k, v, real), attend, functools.partial(attend, lasting))
    dense, *seconds = race.seconds
    anew, kept = (
        max(each / dense - kernel.per_work * computed / whole, 0)
        for each, (computed, whole) in zip(seconds, works, strict=True)
    )
    return PlanningTiming(tokens=call.tokens, heads=call.heads, is_steady=race.is_steady, anew=anew, kept=kept)


def _new_memory() -> PlanMemory:
    memory = PlanMemory()
    memory.begin_pass(Step(0, 50))
    return memory


def _describe(call: CallClass, tokens: int, kernel: KernelTiming, verdict: Verdict, method: str) -> str:
    assert verdict.cost is not None
    break_even = min(verdict.cost.break_even(), 1)
    outcome = (
        f"it is faster below {math.floor(100 * break_even)}% of the work" if break_even > 0 else "it is never faster"
    )
    chosen = [
        *["the window order"] * verdict.uses_windows,
        "8 bits" if verdict.precision == "8bit" else "full precision",
        *[f"launch setting {verdict.launch}"] * bool(verdict.launch),
    ]
    return (
        f"measured for {tokens:,} tokens and {call.heads} heads: {call.dense.name} takes "
        f"{1000 * kernel.seconds_for(tokens, call.heads):.3g} ms. Beside a dense call, `{method}` in "
        f"{' and '.join(chosen)} takes {verdict.cost.fixed:.0%} plus {verdict.cost.per_work:.2f} times its work, "
        f"so {outcome}"
    )
