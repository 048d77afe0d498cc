"""The demo model's pixel-space pipeline."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.video_processor import VideoProcessor
from safetensors.torch import load_file

from mindsd_kit.demo.model import (
    FRAMES,
    MAX_TOKENS_PER_AXIS,
    PATCH,
    SIZE,
    build_transformer,
    embed_words,
    moving_coordinates,
)
from mindsd_kit.demo.vocabulary import ATTRIBUTES, DEFAULT_PROMPT, parse_prompt
from mindsd_kit.errors import ArgumentError

WEIGHTS = Path(__file__).with_name("weights.safetensors")
# Pixels are so redundant that the shapes' paths are settled at very high noise.
_FLOW_SHIFT = 6.0


class DemoPipeline(DiffusionPipeline):
    """Text to video with a stock Wan transformer, and no text encoder or VAE."""

    model_cpu_offload_seq = "transformer"

    def __init__(self, transformer: WanTransformer3DModel, scheduler: FlowMatchEulerDiscreteScheduler) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    @torch.no_grad()
    def __call__(
        self,
        prompt: str = DEFAULT_PROMPT,
        height: int = SIZE,
        width: int = SIZE,
        num_frames: int = FRAMES,
        num_inference_steps: int = 16,
        generator: torch.Generator | None = None,
        output_type: str = "np",
    ) -> WanPipelineOutput:
        for name, value, unit in (("height", height, PATCH), ("width", width, PATCH), ("num_frames", num_frames, 1)):
            if value % unit or not 0 < value <= MAX_TOKENS_PER_AXIS * unit:
                raise ArgumentError(
                    f"{name}={value}: the demo model takes multiples of {unit} up to {MAX_TOKENS_PER_AXIS * unit}"
                )
        device, dtype = self._execution_device, self.transformer.dtype
        words = _word_indices(prompt, generator)
        text = embed_words(words).to(device, dtype)
        clip = torch.randn(1, 3, num_frames, height, width, generator=generator).to(device)
        positions = moving_coordinates(words, num_frames, height, width).to(device)

        self.scheduler.set_timesteps(sigmas=_even_sigmas(num_inference_steps), device=device)
        for index, timestep in enumerate(self.progress_bar(self.scheduler.timesteps)):
            with self.transformer.cache_context("cond"):
                inputs = torch.cat([clip, positions], dim=1).to(dtype)
                clean = self.transformer(inputs, timestep[None], text, return_dict=False)[0]
            velocity = (clip - clean.float()) / self.scheduler.sigmas[index]
            clip = self.scheduler.step(velocity, timestep, clip).prev_sample
        self.maybe_free_model_hooks()
        return WanPipelineOutput(frames=VideoProcessor().postprocess_video(clip, output_type))


def _even_sigmas(steps: int) -> np.ndarray:
    # Training never saw pure noise, so the first step starts just below it.
    return 0.95 * np.arange(steps, 0, -1) / steps


def _word_indices(prompt: str, generator: torch.Generator | None) -> torch.Tensor:
    """`[1, 3]`. The generator settles what the prompt leaves open."""

    def pick(word: str | None, group: tuple[str, ...]) -> int:
        drawn = int(torch.randint(len(group), (), generator=generator))
        return drawn if word is None else group.index(word)

    return torch.tensor([list(map(pick, parse_prompt(prompt), ATTRIBUTES))])


def load_demo_pipeline(dtype: torch.dtype = torch.float32) -> Any:
    with torch.random.fork_rng(devices=[]):
        transformer = build_transformer().eval()
    transformer.load_state_dict(load_file(WEIGHTS))
    # torch's own `to`: diffusers' warns about float32 modules on every cast.
    return DemoPipeline(torch.nn.Module.to(transformer, dtype), FlowMatchEulerDiscreteScheduler(shift=_FLOW_SHIFT))
