"""What the cache needs to know about diffusers' schedulers."""

import re
from typing import Any, NamedTuple

import torch

Scalar = torch.Tensor | float  # A scheduler's tables may lie on the device, and are not read from there.

_RENEWING = re.compile(r"LCM|TCD|SCM|DMD|CMStochastic|ConsistencyDecoder")
_SMALLEST = 1e-4  # Some schedules begin without signal or end without noise, and both are divided by.


class Level(NamedTuple):
    """A step's latents are `signal * clean + noise * epsilon`, and `clean = of_output * output + of_latents * latents`.

    The default is for a scheduler of unknown kind, whose model output is then forecast as it stands.
    """

    signal: Scalar = 0.0
    noise: Scalar = 1.0
    of_output: Scalar = 1.0
    of_latents: Scalar = 0.0


def renews_noise(scheduler: object) -> bool:
    """Whether each step adds fresh noise to the predicted clean sample, so that steps have little in common."""
    return bool(_setting(scheduler, "stochastic_sampling")) or _is_named(scheduler, _RENEWING)


def position(scheduler: object, step: int, index: int) -> float:
    """How far along the schedule a timestep is, in steps. A second-order step has another at its end or middle."""
    if getattr(scheduler, "order", 1) != 2 or index != 2 * step + 1:
        return step
    return step + (1 if _is_named(scheduler, "Heun") else 0.5)


def level_of(scheduler: Any, timestep: Any) -> Level:
    """For the step that the scheduler is about to take."""
    kind, sigma = _setting(scheduler, "prediction_type"), _sigma(scheduler, timestep)
    if sigma is None or _setting(scheduler, "invert_sigmas"):
        return Level()
    if hasattr(scheduler, "precondition_outputs"):  # EDM
        return Level(1.0, sigma, *(scheduler.precondition_outputs(x, 1 - x, sigma) for x in (0.0, 1.0)))
    if kind is None and _is_named(scheduler, "Flow"):
        kind = "flow_prediction"
    if kind == "flow_prediction" or _setting(scheduler, "use_flow_sigmas"):
        signal, noise = (1 - sigma).clamp(min=_SMALLEST), sigma
    else:  # Euler and its kin leave the signal at full strength, and so start from more than unit noise.
        is_normalised = isinstance(start := getattr(scheduler, "init_noise_sigma", 1.0), float) and start == 1
        signal = (1 + sigma**2).rsqrt() if is_normalised else torch.ones_like(sigma)
        noise = sigma * signal
    size = (signal**2 + noise**2).sqrt()
    factors: dict[str, tuple[Scalar, Scalar]] = {
        "flow_prediction": (-noise, 1.0),
        "epsilon": (-noise / signal, 1 / signal),
        "v_prediction": (-noise / size, signal / size**2),
        "sample": (1.0, 0.0),
    }
    return Level(signal, noise, *factors[kind]) if kind in factors else Level()


def _sigma(scheduler: Any, timestep: Any) -> torch.Tensor | None:
    sigmas, alphas = getattr(scheduler, "sigmas", None), getattr(scheduler, "alphas_cumprod", None)
    if timestep is None:
        return None
    time = torch.as_tensor(timestep).flatten()[0]
    has_sigmas = isinstance(sigmas, torch.Tensor) and hasattr(scheduler, "step_index")
    # The middle of a second-order step is not among the sigmas.
    if isinstance(alphas, torch.Tensor) and (not has_sigmas or getattr(scheduler, "order", 1) == 2):
        alpha = alphas[time.float().round().long().clamp(0, len(alphas) - 1)].float().clamp(min=_SMALLEST**2)
        return (1 / alpha - 1).sqrt().clamp(min=_SMALLEST)
    if not has_sigmas:
        return None
    index = scheduler.step_index
    if index is None:
        index = (scheduler.timesteps - time.to(scheduler.timesteps.device)).abs().argmin()
    return scheduler.sigmas[index].float().clamp(min=_SMALLEST)


def _setting(scheduler: object, key: str) -> Any:
    return getattr(getattr(scheduler, "config", None), key, None)


def _is_named(scheduler: object, pattern: str | re.Pattern[str]) -> bool:
    return any(re.search(pattern, cls.__name__) for cls in type(scheduler).__mro__)
