"""Calls a pipeline, and turns its failures into messages."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mindsd_kit.attributes import overridden
from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.generation.io.encoding import Sound
from mindsd_kit.generation.pipeline_call import PipelineCall, pixels_of, seeded
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.models import is_denoiser
from mindsd_kit.patching import upstream

_WITH_LESS_MEMORY = "try --vae-tiling, a lower --memory, or a smaller --height, --width or --frames"


def run(pipeline: Any, arguments: dict[str, Any], seed: int) -> tuple[np.ndarray, Sound | None]:
    """Generate uint8 `[frames, height, width, 3]`, and any sound. torch's global generators are left as they were."""
    name, call = type(pipeline).__name__, PipelineCall(arguments, seed).fresh_arguments(pipeline)
    with seeded(seed, upstream.device_of(pipeline)), guarded(pipeline, arguments):
        output = pipeline(**call)
        frames, sound = pixels_of(output, name)[0], _sound_of(output, pipeline)
    if frames.shape[-1] == 1:
        frames = frames.repeat(3, axis=-1)
    if frames.shape[-1] != 3:
        raise ArgumentError(f"{name} returned shape {list(frames.shape)}; it must return RGB images or videos")
    require_finite(torch.from_numpy(frames), "the result is")
    return np.stack([(frame.clip(0, 1) * 255).round().astype(np.uint8) for frame in frames]), sound


def _sound_of(output: Any, pipeline: Any) -> Sound | None:
    """LTX-2's vocoder knows the rate, and a modular pipeline returns it."""
    if not hasattr(output, "get") or (audio := output.get("audio")) is None:
        return None
    samples = torch.as_tensor(audio[0]).float().cpu()
    require_finite(samples, "the sound is")
    rate = output.get("sampling_rate") or pipeline.vocoder.config.output_sampling_rate
    return Sound(np.atleast_2d(samples.numpy()), int(rate))


@contextlib.contextmanager
def guarded(pipeline: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Inside, latents that are not finite are an error, and whatever the pipeline raises becomes one message."""
    try:
        with out_of_memory_explained(_WITH_LESS_MEMORY), _finite_latents(pipeline):
            yield
    except MindsdError:
        raise
    except Exception as error:
        given = {name: value for name, value in arguments.items() if isinstance(value, int | float)}
        raise ArgumentError(
            f"{type(pipeline).__name__} could not run with {given}: {type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def _finite_latents(pipeline: Any) -> Iterator[None]:
    """Decoding clamps, so the pixels alone would pass an overflow off as a black or white image."""
    vae = getattr(pipeline, "vae", None)
    with contextlib.ExitStack() as stack:
        if vae is None:
            for model in (part for name, part in pipeline.components.items() if is_denoiser(name, part)):
                hook = model.register_forward_hook(lambda _, __, output: require_finite(output[0], "the latents are"))
                stack.enter_context(hook)
        else:
            decode = vae.decode

            def checked_decode(latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                require_finite(latents, "the latents are")
                decoded = decode(latents, *args, **kwargs)
                require_finite(decoded[0], "the VAE's output is")
                return decoded

            stack.enter_context(overridden(vae, "decode", checked_decode))
        yield


def require_finite(values: torch.Tensor, subject: str) -> None:
    # The extremes carry any NaN or infinity, and need no copy of a whole video.
    if not all(extreme.isfinite() for extreme in (values.min(), values.max())):
        raise ArgumentError(
            f"{subject} not finite, so nothing was written; try --dtype bfloat16 or float32, and check any LoRA"
        )
