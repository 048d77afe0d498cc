"""What a cached step costs beside a computed one, on a Wan transformer of real width and depth."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import torch

from mindsd_kit.patching.api import patch
from mindsd_kit.sparse.schedule import MIN_STEPS_TO_CACHE

BLOCKS, HEADS, FFN, TEXT = 30, 12, 8960, (512, 4096)  # Wan 2.1 1.3B
CPU_CLIP, CLIP = (5, 192, 192), (33, 480, 832)  # frames, height and width


@dataclass(frozen=True)
class StepCost:
    tokens: int
    computed_seconds: float  # of the blocks alone
    cached_seconds: float  # all other time in the pipeline, replay included, charged to the cached steps

    @property
    def share(self) -> float:
        return self.cached_seconds / self.computed_seconds


def measure(device: torch.device, dtype: torch.dtype, clock: Callable[[], float]) -> StepCost:
    with torch.random.fork_rng(devices=[]):
        model = diffusers.WanTransformer3DModel(num_attention_heads=HEADS, ffn_dim=FFN, text_dim=TEXT[1], num_layers=1)
        text = torch.randn(1, *TEXT).to(device, dtype)
    torch.nn.Module.to(model.eval(), device, dtype)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = diffusers.WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=model)
    pipe.set_progress_bar_config(disable=True)
    size = dict(zip(("num_frames", "height", "width"), CPU_CLIP if device.type == "cpu" else CLIP, strict=True))
    arguments = {"prompt_embeds": text, **size, "num_inference_steps": MIN_STEPS_TO_CACHE, "guidance_scale": 1}

    def generate() -> StepCost:
        marks: list[float] = []
        with (
            model.blocks[0].register_forward_pre_hook(lambda *_: marks.append(-clock())),
            model.blocks[-1].register_forward_hook(lambda *_: marks.append(clock())),
            patch(pipe, "dense", cache={"method": "replay", "budget": 3 / MIN_STEPS_TO_CACHE}) as handle,
        ):
            started = clock()
            latents = pipe(**arguments, generator=torch.Generator(), output_type="latent")[0]
            total, report = clock() - started, handle.report()
        computed, cached = sum(marks) / len(report.computed_steps), (total - sum(marks)) / len(report.cached_steps)
        return StepCost(latents[0, 0].numel() // 4, computed, cached)

    generate()  # One block is enough to warm up.
    # The blocks share their random weights, which saves 5 GB. One block's are already larger than a CPU's caches.
    weights = {id(weight): weight for weight in model.parameters()}
    model.blocks.extend([copy.deepcopy(model.blocks[0], dict(weights)) for _ in range(BLOCKS - 1)])
    return generate()
