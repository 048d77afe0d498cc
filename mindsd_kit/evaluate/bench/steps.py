"""Stock against patched over a run of steps, so that each figure bears its share of ordering and measuring."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mindsd_kit.config import Config, load_config
from mindsd_kit.evaluate.bench import models
from mindsd_kit.evaluate.bench.sparse_kernel import WAN_480P, WAN_720P, grid_of
from mindsd_kit.evaluate.timing import BenchSetup, Case, ContenderTimes, without_warnings
from mindsd_kit.kernels.attention.kernels import choose_attention
from mindsd_kit.kernels.profile.clock import timed
from mindsd_kit.layers.attention_module import attend_as_configured
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.sparse.engine import Engine
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.schedule import Layer, Step

# In 50 steps, orders last for 4, and a layer that has gone dense stays so for 12 or more. Runs are whole cycles.
_SCHEDULE, _SPARSE_CYCLE, _DENSE_CYCLE, _LAP = 50, 4, 12, 48
_WARM_UP_STEPS = 2  # one that orders, and one that keeps the order
_CPU_TOKENS = 4096
_UNREACHABLE_ERROR = 1e-6
_MOST_ERROR = 0.15  # The default limit, and 8-bit rounding on top.
CALLS = [(16_384, 12), (WAN_480P, 12), (WAN_720P, 40)]  # tokens and heads
# The host waits once a pass. As in a model, several short calls share that wait.
_QUICK_CALLS_A_PASS = 8


class Contender(NamedTuple):
    name: str
    run_step: Callable[[int], torch.Tensor]
    report: Callable[[], Report] | None = None


def over_steps(setup: BenchSetup) -> Iterator[Case]:
    """With one length for all, rows that differ only in theirs run once."""
    length = setup.tokens or (_CPU_TOKENS if setup.device.type == "cpu" else None)
    for tokens, heads in dict.fromkeys((length or tokens, heads) for tokens, heads in CALLS):
        yield from _calls(setup, tokens, heads)
    for model in dict.fromkeys(model._replace(tokens=length or model.tokens) for model in models.MODELS):
        yield _blocks(setup, model)


def _configs(setup: BenchSetup, **settings: Any) -> dict[str, Config]:
    """The default preset without its dense steps, in each precision that the device has a kernel for."""
    sample = torch.zeros(1, 1, 1, 128, dtype=setup.dtype, device=setup.device)
    has_8_bits = choose_attention("auto", sample, sample, sample, "8bit").fallback is None
    names = {"full": "patched", **({"8bit": "patched, 8 bits"} if has_8_bits else {})}
    return {name: load_config(dense_first_steps=0, precision=kind, **settings) for kind, name in names.items()}


def _calls(setup: BenchSetup, tokens: int, heads: int) -> Iterator[Case]:
    generator = torch.Generator(setup.device).manual_seed(0)
    noise = torch.randn(3, 1, tokens, heads, 128, generator=generator, device=setup.device, dtype=setup.dtype)
    q, k, v = noise.transpose(2, 3)  # stored as a model's projections are
    v += 1  # Beside a common part of the values, errors are small, so the limit is checked but does not bind.
    layout = TokenLayout((Span.of_grid(grid_of(tokens)),))

    is_quick = setup.device.type != "cpu" and tokens <= WAN_480P
    layers = [Layer("transformer", number, None) for number in range(_QUICK_CALLS_A_PASS if is_quick else 1)]

    def stock(_: int) -> torch.Tensor:
        for _ in range(2 * len(layers)):
            out = F.scaled_dot_product_attention(q, k, v)
        return out

    def patched(engine: Engine, step: int) -> torch.Tensor:
        for _ in range(2):
            engine.begin_pass(Step(step, _SCHEDULE), 0)
            for layer in layers:
                out = attend_as_configured(engine, q, k, v, layout, layer, 128**-0.5)
        return out

    for kind, cycle, settings in (
        ("a sparse call", _SPARSE_CYCLE, {"min_tokens": 0}),
        ("a call whose heads all go dense", _DENSE_CYCLE, {"max_error": _UNREACHABLE_ERROR}),
    ):
        engines = {name: Engine(config) for name, config in _configs(setup, **settings).items()}
        ours = [Contender(name, functools.partial(patched, engine), engine.report) for name, engine in engines.items()]
        title = f"{kind}, with guidance: {tokens} tokens, {heads} heads of 128"
        yield _race(title, [Contender("SDPA", stock), *ours], setup, cycle, 2 * len(layers))


def _blocks(setup: BenchSetup, model: models.Model) -> Case:
    from mindsd_kit.patching import patch

    plain, inputs = models.build(model, grid_of(model.tokens), setup.device, setup.dtype)

    def run_step(module: torch.nn.Module, handle: Any, step: int) -> torch.Tensor:
        if handle is not None:
            handle.set_step(step, _SCHEDULE)
        return [module(**inputs)[0] for _ in range(model.branches)][-1]

    contenders = [Contender("stock", functools.partial(run_step, plain, None))]
    for name, config in _configs(setup).items():
        duplicate = copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()})
        handle = patch(duplicate, config)
        contenders.append(Contender(name, functools.partial(run_step, duplicate, handle), handle.report))
    return _race(
        f"a pass through {model.name}: {model.tokens} tokens", contenders, setup, _SPARSE_CYCLE, model.branches
    )


def _race(title: str, contenders: list[Contender], setup: BenchSetup, cycle: int, runs_a_step: int) -> Case:
    """Checks each against the first, then times them in turn, step by step. Seconds are the mean for one run."""
    steps = math.ceil(setup.repeats * _SPARSE_CYCLE / cycle) * cycle
    entries = [ContenderTimes(contender.name, is_baseline=contender.report is None) for contender in contenders]
    case = Case(f"{title}, {setup.dtype}, mean over {steps} steps", entries)
    with without_warnings():  # The notes say what stayed dense.
        expected = contenders[0].run_step(0).float()
        for entry, contender in zip(entries[1:], contenders[1:], strict=True):
            outputs = map(contender.run_step, range(_WARM_UP_STEPS))
            entry.error = float(torch.stack([(out - expected).norm() for out in outputs]).max() / expected.norm())
            case.passed &= entry.within(_MOST_ERROR)
        if not case.passed:
            return case
        rounds = [[timed(setup.device, each.run_step, step % _LAP) for each in contenders] for step in range(steps)]
        seconds = [sum(times) / (steps * runs_a_step) for times in zip(*rounds, strict=True)]
        for entry, contender, mean in zip(entries, contenders, seconds, strict=True):
            entry.seconds, entry.speed_up = mean, seconds[0] / mean
            entry.note = _what_ran(contender.report()) if contender.report else ""
    return case


def _what_ran(report: Report) -> str:
    """So that a fallback cannot pass for the kernel's figure."""
    sparse = [f"sparse on {report.backend}, at {report.work:.1%} of the work"] if report.work is not None else []
    return "; ".join([*sparse, *(f"dense: {reason}" for reason in report.dense_calls), *report.notes])
