"""Calls a pipeline, and turns its failures into messages."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mindsd_kit.config import Config
from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.generation.io.encoding import Clip, Sound, check_format
from mindsd_kit.generation.job import Job, Problems
from mindsd_kit.generation.pipeline_call import PipelineCall, pixels_of, seeded
from mindsd_kit.generation.source import Source
from mindsd_kit.loading import ranks
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.models import family_of
from mindsd_kit.parallel import checks as parallel_checks
from mindsd_kit.parallel import groups
from mindsd_kit.patching import upstream
from mindsd_kit.patching.api import Handle, patch
from mindsd_kit.sparse.report import Report

_WITH_LESS_MEMORY = "try --vae-tiling, --offload, or a smaller --height, --width or --frames"


def check_formats(source: Source, jobs: Sequence[Job], suffixes: Sequence[str], quality: int | None) -> None:
    problems = Problems()
    for job, suffix in zip(jobs, suffixes, strict=True):
        with problems.at(job.file, job.line):
            check_format(suffix, source.caller(job).makes_video and job.frames != 1, quality)
    problems.raise_any()


def generate_alone(source: Source, config: Config, job: Job) -> tuple[Clip, dict[str, Any], Report]:
    """Load and patch a source for one job, which all processes share."""
    if (processes := groups.world_size()) != (needed := parallel_checks.ranks_per_job(config)):
        raise ArgumentError(
            f"there are {processes} processes, and one job with ulysses: {config.ulysses}, which takes {needed}; "
            f"add --ulysses {processes * config.ulysses // needed} to use them all, or --prompts to share rows"
        )
    pipeline = source.load()
    with ranks.shut_down_after(), patch(pipeline, config) as handle:
        return *generate(source, handle, config, job), handle.report()


def generate(source: Source, handle: Handle, config: Config, job: Job) -> tuple[Clip, dict[str, Any]]:
    """The result of a job on a source that is loaded and patched, and the facts about it for JSON."""
    (arguments, settings), pipeline = source.call(job), source.pipeline_for(job)
    started = time.perf_counter()
    frames, sound = run(pipeline, arguments, torch.Generator().manual_seed(job.seed))
    seconds, size = time.perf_counter() - started, dict(zip(("frames", "height", "width"), frames.shape, strict=False))
    if source.caller(job).uses_guider:
        settings["guidance"] = getattr(pipeline.guider, "guidance_scale", None)
    settings |= {key: length for key, length in size.items() if key != "frames" or source.caller(job).makes_video}
    settings |= {"quantize": source.options.quantize} if source.options.quantize else {}
    loras = (lora._replace(path=Path(lora.path.name)) for lora in source.setup(job).loras)
    metadata = {  # without the paths of this machine, since the file may be shared
        "prompt": job.prompt,
        "negative_prompt": job.negative_prompt,
        "seed": job.seed,
        "model": source.checkpoint.name or None,
        "lora": list(map(str, loras)),
        "settings": settings,
        "config": config.to_dict(),
    }
    return Clip(frames, settings.get("fps", source.fps), sound, metadata), {
        **size,
        "seed": job.seed,
        "settings": settings,
        "device": str(source.device),
        "dtype": str(source.dtype).removeprefix("torch."),
        "seconds": seconds,
        "report": handle.report().to_dict(),
    }


def run(pipeline: Any, arguments: dict[str, Any], generator: torch.Generator) -> tuple[np.ndarray, Sound | None]:
    """Generate `[frames, height, width, 3]`, and any sound. torch's global generators are left as they were."""
    name, seed = type(pipeline).__name__, generator.initial_seed()
    call = PipelineCall(arguments, seed).fresh_arguments(pipeline)
    if "generator" in call:
        call["generator"] = generator
    with seeded(seed, upstream.device_of(pipeline)), guarded(pipeline, arguments):
        output = pipeline(**call)
        frames, sound = pixels_of(output, name)[0], _sound_of(output, pipeline)
    if frames.shape[-1] != 3:
        raise ArgumentError(f"{name} returned shape {list(frames.shape)}; it must return RGB images or videos")
    _require_finite(torch.from_numpy(frames), "the result is")
    return frames, sound


def _sound_of(output: Any, pipeline: Any) -> Sound | None:
    """LTX-2's vocoder knows the rate, and a modular pipeline returns it."""
    if not hasattr(output, "get") or (audio := output.get("audio")) is None:
        return None
    samples = torch.as_tensor(audio[0]).float().cpu()
    _require_finite(samples, "the sound is")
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
    """Decoding clamps, so the pixels alone would pass an overflow off as a black or white picture."""
    vae = getattr(pipeline, "vae", None)
    with contextlib.ExitStack() as stack:
        if vae is None:
            for model in filter(family_of, pipeline.components.values()):
                hook = model.register_forward_hook(lambda _, __, output: _require_finite(output[0], "the latents are"))
                stack.enter_context(hook)
        else:
            decode = vae.decode

            def checked_decode(latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                _require_finite(latents, "the latents are")
                decoded = decode(latents, *args, **kwargs)
                _require_finite(decoded[0], "the VAE's output is")
                return decoded

            if "decode" in vars(vae):
                stack.callback(setattr, vae, "decode", decode)
            else:
                stack.callback(delattr, vae, "decode")
            vae.decode = checked_decode
        yield


def _require_finite(values: torch.Tensor, subject: str) -> None:
    # The extremes carry any NaN or infinity, and need no copy of a whole video.
    if not all(extreme.isfinite() for extreme in (values.min(), values.max())):
        raise ArgumentError(
            f"{subject} not finite, so nothing was written; try --dtype bfloat16 or float32, and check any LoRA"
        )
