"""Times the attention kernel against the user's dense path, and picks its launch setting and its precision."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from mindsd_kit.errors import BackendLimitError, MindsdError
from mindsd_kit.kernels import first_use, profile
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.kernels.attention.kernels import choose_attention, traits_for
from mindsd_kit.kernels.dense import sdpa_path
from mindsd_kit.kernels.dispatch import REFERENCE, KernelFault, announce_fallback
from mindsd_kit.kernels.profile import clock
from mindsd_kit.kernels.profile.records import SHORTEST, CallClass, KernelTiming
from mindsd_kit.plan import BlockPlan, block_count

NEAR_TIE = 0.95  # What takes more than this share of the default's time does not replace it.
EIGHT_BIT_GAIN = 0.9  # Rounding has to earn more.
_DENSITIES = (0.2, 0.6)
# Seconds of the dense path. Heads are added until the host's part is small, and lengths are halved to stay quick.
_LONG_ENOUGH, _TOO_LONG = 0.05, 0.3
_SMALL_BYTES = 2**25


def kernel_timing(call: CallClass, precision: str) -> KernelTiming | None:
    """None if the back end has no working kernel for such calls, or if it has not been timed and cannot be now."""
    if call.tokens < SHORTEST or call.backend == REFERENCE:
        return None
    like = torch.empty(1, 1, 128, call.head_size, dtype=call.dtype, device=call.device)
    try:
        subject = f"{choose_attention(call.backend, like, like, like, precision).kernel.name} ({precision})"
        return profile.timing(call, subject, KernelTiming, functools.partial(_measure, call, precision))
    except KernelFault as fault:
        if precision == "8bit":  # At full precision, the call itself will meet the fault and say so.
            announce_fallback(f"in 8 bits, {fault.fallback}")
    except BackendLimitError:
        pass
    return None


def sparse_precision(wanted: str, call: CallClass) -> str:
    """`auto` is 8 bits for half types, where those are measured to be clearly faster."""
    if wanted != "auto":
        return wanted
    eight = kernel_timing(call, "8bit") if call.dtype.itemsize == 2 else None
    full = eight and kernel_timing(call, "full")
    return "8bit" if eight and full and eight.per_work <= EIGHT_BIT_GAIN * full.per_work else "full"


def whole_plan(
    q: torch.Tensor, k: torch.Tensor, real_keys: torch.Tensor | None, precision: str, launch: int
) -> BlockPlan:
    """Dense attention as a plan of one block. `real_keys` is `[B or 1, 1, 1, S]`."""
    everything = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=q.device)
    plan = BlockPlan(everything, (q.shape[2], k.shape[2]), precision=precision, launch=launch)
    if real_keys is None:
        return plan
    padding_last = real_keys[:, 0].argsort(dim=2, descending=True, stable=True)
    return replace(plan, key_order=padding_last, key_lengths=real_keys.sum(dim=(1, 2, 3)).expand(len(q)))


def dense_run(
    call: CallClass, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, real: torch.Tensor | None
) -> Callable[[], object]:
    """The user's dense path, which has run once. SDPA stands in where it refuses the call, as many refuse a mask."""
    inputs = q, k, v, q.shape[3] ** -0.5, None if real is None else real[:, None, None]
    try:
        call.dense.run(*inputs)
    except Exception as error:
        if isinstance(error, MindsdError) or first_use.is_out_of_memory(error):
            raise
        call = call._replace(dense=sdpa_path(call.device))
        call.dense.run(*inputs)
    return functools.partial(call.dense.run, *inputs)


def _measure(call: CallClass, precision: str) -> KernelTiming:
    tokens, heads = _size(call)
    q, k, v, real = call.inputs(tokens, heads)
    traits = traits_for(call.backend, call.device, call.dtype, tokens, precision)

    def run(plan: BlockPlan, launch: int) -> None:
        execute(q, k, v, replace(plan, launch=launch), q.shape[3] ** -0.5, call.backend)

    def run_whole(launch: int) -> None:
        run(whole_plan(q, k, None if real is None else real[:, None, None], precision, launch), launch)

    few, many = (_random_plan(call, tokens, traits.fine_blocks, density, precision) for density in _DENSITIES)
    launch, is_steady = _best_launch(call.device, functools.partial(run, few), traits.launch_settings)
    run_whole(launch)
    ours = [functools.partial(run, plan, launch) for plan in (few, many)]
    race = clock.race(call.device, dense_run(call, q, k, v, real), functools.partial(run_whole, launch), *ours)
    dense, whole, low, high = race.seconds
    added_work = float(many.block_mask.float().mean() - few.block_mask.float().mean())
    return KernelTiming(
        tokens=call.tokens,
        heads=call.heads,
        is_steady=is_steady and race.is_steady,
        timed_tokens=tokens,
        timed_heads=heads,
        dense_seconds=dense,
        launch=launch,
        whole=whole / dense,
        per_work=max((high - low) / added_work, whole / 2) / dense,  # Noise must not make kept blocks look free.
    )


def _size(call: CallClass) -> tuple[int, int]:
    """The tokens and heads to time."""

    def one_head(tokens: int) -> float:
        run = dense_run(call, *call.inputs(tokens, 1))
        return max(min(clock.timed(call.device, run) for _ in range(2)), 1e-9)

    tokens = call.tokens
    while tokens >= 4 * SHORTEST:
        tokens //= 2
    while (seconds := one_head(tokens)) * 4 <= _TOO_LONG and tokens < call.tokens:
        tokens *= 2
    return tokens, min(math.ceil(_LONG_ENOUGH / seconds), most_heads(call, tokens))


def most_heads(call: CallClass, tokens: int) -> int:
    """With two thirds of the heads, a timing needs no more memory than the call."""
    small = _SMALL_BYTES // (tokens * call.head_size * call.dtype.itemsize)
    return min(max(2 * call.heads // 3, small, 1), call.heads)


def _random_plan(call: CallClass, tokens: int, blocks: tuple[int, int], density: float, precision: str) -> BlockPlan:
    shape = [block_count(tokens, block) for block in blocks]
    mask = first_use.SeededTensors(call.device, torch.float32).order(1, 1, *shape) < density * shape[1]
    return BlockPlan(mask.to(call.device), blocks, summary_size=32, precision=precision)


def _best_launch(device: torch.device, run: Callable[[int], None], count: int) -> tuple[int, bool]:
    """Also whether the timing was steady. A setting that does not compile, fit or pass its check is dropped."""
    run(0)
    working = [0]
    for launch in range(1, count):
        with contextlib.suppress(KernelFault):
            run(launch)
            working.append(launch)
    if working == [0]:
        return 0, True
    seconds, is_steady = clock.race(device, *(functools.partial(run, launch) for launch in working))
    best = min(seconds)
    return working[seconds.index(best)] if is_steady and best <= NEAR_TIE * seconds[0] else 0, is_steady
