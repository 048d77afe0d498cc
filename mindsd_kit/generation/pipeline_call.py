"""One call of a pipeline, which can be repeated with the same noise."""

import contextlib
import inspect
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief, suggest
from mindsd_kit.loading.pipelines import Parameters
from mindsd_kit.loading.spec import MAX_SEED

_OUTPUT_TYPES = ("np", "pt", "pil")


@dataclass(frozen=True)
class PipelineCall:
    arguments: Mapping[str, Any]
    seed: int  # of the generator, unless the arguments have one, and of torch's global generators

    @classmethod
    def read(cls, pipe: Any, given: Mapping[str, Any], default_seed: int = 0) -> Self:
        """From the pipeline's keyword arguments, and perhaps a `seed`."""
        arguments = dict(given)
        seed = arguments.pop("seed", None)
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
            raise ArgumentTypeError(f"seed={brief(seed)} must be a whole number")
        if seed is not None and not 0 <= int(seed) <= MAX_SEED:
            raise ArgumentError(f"seed={brief(seed)} must be from 0 to {MAX_SEED}")
        if seed is not None and arguments.get("generator") is not None:
            raise ArgumentError(f"seed={seed} and generator both choose the noise; pass one of them")
        if arguments.get("output_type", "np") not in _OUTPUT_TYPES:
            raise ArgumentError(
                f"output_type={brief(arguments['output_type'])} gives no pixels to measure; "
                f"leave it out, or choose from: {', '.join(_OUTPUT_TYPES)}"
            )
        parameters = Parameters.of(pipe)
        for name in arguments:
            if not parameters.takes(name):
                raise ArgumentError(f"{type(pipe).__name__} takes no {brief(name)}; {suggest(name, parameters.named)}")
        call = cls(arguments, default_seed if seed is None else int(seed))
        try:
            inspect.signature(pipe).bind(**call.fresh_arguments(pipe))
        except TypeError as error:
            raise ArgumentError(f"{type(pipe).__name__} cannot be called: {error}") from None
        return call

    def with_seed(self, seed: int) -> Self:
        """The same call from other noise."""
        return type(self)({k: v for k, v in self.arguments.items() if k not in ("generator", "latents")}, seed)

    def fresh_arguments(self, pipe: Any) -> dict[str, Any]:
        """Copies, since a pipeline advances its generator and may write to its latents."""
        arguments = {name: _copy(value) for name, value in self.arguments.items()}
        parameters = Parameters.of(pipe)
        if arguments.get("generator") is None and parameters.takes("generator"):
            arguments["generator"] = torch.Generator().manual_seed(self.seed)
        if "seed" in parameters.named:
            arguments["seed"] = self.seed
        if parameters.takes("output_type"):
            arguments.setdefault("output_type", "np")
        return arguments

    def summary(self) -> dict[str, Any]:
        """The arguments that are plain text or numbers, for a record."""
        plain = {name: value for name, value in self.arguments.items() if isinstance(value, str | int | float)}
        return plain if self.arguments.get("generator") is not None else {**plain, "seed": self.seed}


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Some pipelines draw from the global generators even when given one."""
    on_cpu = device.type == "cpu"
    devices = [] if on_cpu else range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices, device_type=device.type):
        (torch.default_generator if on_cpu else torch).manual_seed(seed)
        yield


def pixels_of(output: Any, pipeline_name: str) -> np.ndarray:
    """Whatever the output type, float32 `[samples, frames, height, width, channels]`."""
    if hasattr(output, "kwargs_mapping"):  # the state of a modular pipeline
        output = (output.get("videos", output.get("images")),)
    batch = output if isinstance(output, np.ndarray | torch.Tensor | list) else output[0]
    if isinstance(batch, torch.Tensor):
        batch = batch.detach().float().cpu().movedim(-3, -1) if batch.ndim > 3 else batch.detach().float().cpu()
    pixels = np.asarray(batch)
    if pixels.ndim not in (4, 5) or pixels.shape[-1] not in (1, 3, 4):
        raise ArgumentError(
            f"{pipeline_name} returned shape {list(pixels.shape)}; it must return a batch of images or videos"
        )
    pixels = pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels.astype(np.float32, copy=False)
    return pixels if pixels.ndim == 5 else pixels[:, None]


def _copy(value: object) -> object:
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_copy, value))
    return value
