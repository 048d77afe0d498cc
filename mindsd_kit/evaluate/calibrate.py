"""Times the device at some sizes, stores that in its profile, and works out what each preset should gain."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mindsd_kit.config import Config, load_config
from mindsd_kit.errors import ArgumentError, BackendError
from mindsd_kit.kernels.attention.kernels import choose_attention, traits_for
from mindsd_kit.kernels.dense import sdpa_path
from mindsd_kit.kernels.dense.execute import choose_takeover
from mindsd_kit.kernels.dense.timing import kernel_timing
from mindsd_kit.kernels.profile.records import CallClass
from mindsd_kit.loading.resolve import ResolvedSpec
from mindsd_kit.models import family_of
from mindsd_kit.patching.blocks import attention_shapes, token_count
from mindsd_kit.sparse import payoff, schedule
from mindsd_kit.sparse.reuse import PlanMemory
from mindsd_kit.sparse.schedule import Step

PRESETS = ("quality", "balanced", "fast", "rainfusion", "turbo")


class CallSize(NamedTuple):
    name: str
    tokens: int
    heads: int
    head_size: int = 128
    is_padded: bool = False


_POPULAR = [
    CallSize("Wan 1.3B, 480p", 32_760, 12),
    CallSize("Wan 14B, 480p", 32_760, 40),
    CallSize("Wan 14B, 720p", 75_600, 40),
    CallSize("HunyuanVideo, 720p", 119_056, 24, is_padded=True),
    CallSize("CogVideoX 5B, 480p", 17_776, 48, 64),
    CallSize("FLUX, 2048²", 16_896, 24),
]
# A CPU's timing also serves all larger calls, so these cover every model with such heads.
_FOR_A_CPU = [CallSize("", tokens, 2, size) for size in (64, 128) for tokens in (1024, 2048, 4096, 8192)]


@dataclass
class ExpectedGain:
    """For the attention calls of one preset."""

    speed_up: float  # over a whole generation, with its dense steps
    is_sparse: bool
    precision: str
    order: str | None  # of the tokens, where the device has chosen it
    assumed_work: float
    break_even_work: float | None


@dataclass
class Calibration:
    """Of one size. The seconds are None where it is too short to be timed."""

    size: CallSize
    dense_path: str
    dense_seconds: float | None
    anew_seconds: float | None  # of a `balanced` call that makes its plan
    kept_seconds: float | None  # of one that reuses an earlier step's
    presets: dict[str, ExpectedGain]


def usual_sizes(device: torch.device) -> list[CallSize]:
    return [*_FOR_A_CPU, _POPULAR[0]] if device.type == "cpu" else _POPULAR


def sizes_of(resolved: ResolvedSpec, request: dict[str, int | None]) -> list[CallSize]:
    """From the model's configs. What the request leaves open of height, width and num_frames is the recipe's."""
    pipeline, recipe, name = resolved.skeleton, resolved.recipe, resolved.recipe.name or resolved.checkpoint.label
    usual = {**dict(zip(("width", "height"), recipe.size or (), strict=False)), "num_frames": recipe.frames}
    size: dict[str, Any] = {key: value or usual.get(key) for key, value in request.items()}
    found = [
        CallSize(name, shape.tokens, shape.heads, shape.head_size, is_padded)
        for model in getattr(pipeline, "components", {}).values()
        if (family := family_of(model))
        for shape in attention_shapes(model, family, tokens=token_count(pipeline, model, size))
        for is_padded in sorted({False, shape.may_be_padded})
        if shape.tokens
    ]
    if not found:
        raise ArgumentError(
            f"--model {resolved.spec.model}: its configs do not tell how many tokens a call has; "
            "give --height and --width, or instead of --model give --tokens, --heads and --head-size"
        )
    return list(dict.fromkeys(found))


def calibrate(size: CallSize, device: torch.device, dtype: torch.dtype, steps: int) -> Calibration:
    """Call it inside `profile.calibrating()`."""
    like = torch.zeros((), dtype=dtype, device=device).expand(1, size.heads, size.tokens, size.head_size)
    if fallback := choose_attention("auto", like, like, like).fallback:
        raise BackendError(f"there is nothing to calibrate for heads of {size.head_size}, because {fallback}")
    call = CallClass.of("auto", like, size.is_padded, sdpa_path(device))
    presets = {name: _forecast(load_config(name), call, like, steps) for name in PRESETS}
    result = Calibration(size, call.dense.name, None, None, None, presets)
    if size.tokens >= traits_for("auto", device, dtype, size.tokens).min_tokens and (
        kernel := kernel_timing(call, "full")
    ):
        settings = schedule.apply_rules(load_config("balanced"), [])
        result.dense_seconds = seconds = kernel.seconds_for(size.tokens, size.heads)
        if planning := payoff.planning_timing(call, kernel, "full", settings):
            result.anew_seconds, result.kept_seconds = (
                seconds * payoff.cost_of(kernel, fixed, size.tokens).at(payoff.expected_work(settings))
                for fixed in (planning.anew, planning.kept)
            )
    return result


def _forecast(config: Config, call: CallClass, like: torch.Tensor, steps: int) -> ExpectedGain:
    takeover = choose_takeover(config.precision, "auto", like, like, like, call.is_padded)
    dense_share, settings, memory = takeover.share if takeover else 1, schedule.apply_rules(config, []), PlanMemory()
    memory.begin_pass(Step(0, steps))
    verdict = payoff.judge(call, like.shape[2], settings, config.precision, memory.period(None), dense_share)
    work = payoff.expected_work(verdict.applied_to(settings))
    sparse_steps = 1 - min(schedule.how_many(config.dense_first_steps, Step(0, steps)) / steps, 1)
    saved = sparse_steps * (1 - verdict.cost.at(work)) if verdict.pays and verdict.cost else 0
    order = ("window" if verdict.uses_windows else "content") if saved and payoff.may_use_windows(settings) else None
    break_even = verdict.cost and max(verdict.cost.break_even(), 0)
    return ExpectedGain(1 / (dense_share * (1 - saved)), saved > 0, verdict.precision, order, work, break_even)
