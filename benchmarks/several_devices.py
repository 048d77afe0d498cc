"""What two ranks gain from `guidance_parallel` and `shard_weights`, at real widths with random weights.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 -m benchmarks.several_devices
"""

import time

import diffusers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import mindsd_kit
from mindsd_kit.parallel.groups import start_processes

STEPS = 8


def build() -> diffusers.WanPipeline:
    """Two blocks of Wan 1.3B, and one of umT5-XXL with a small vocabulary."""
    torch.manual_seed(0)
    text = transformers.UMT5Config(vocab_size=4096, d_model=4096, d_ff=10240, num_heads=64, num_layers=1)
    with torch.device("meta"):  # Its values do not matter, and would take long to draw.
        encoder = transformers.UMT5EncoderModel(text).bfloat16()
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=encoder.to_empty(device="cpu"),
        vae=None,
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer=diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=2),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe: diffusers.WanPipeline) -> tuple[torch.Tensor, float]:
    generator = torch.Generator().manual_seed(0)
    text, negative = torch.randn(2, 1, 16, 4096, generator=generator)
    size = {"height": 96, "width": 96, "num_frames": 5, "num_inference_steps": STEPS}
    dist.barrier()
    started = time.perf_counter()
    output = pipe(
        prompt_embeds=text, negative_prompt_embeds=negative, generator=generator, output_type="latent", **size
    )
    return output[0], time.perf_counter() - started


def bytes_held(model: torch.nn.Module) -> int:
    return sum((x.to_local() if isinstance(x, DTensor) else x).untyped_storage().nbytes() for x in model.parameters())


def main() -> None:
    start_processes()
    pipe, lines = build(), []
    for _ in range(2):
        expected, alone = generate(pipe)
        with mindsd_kit.patch(pipe, "dense", guidance_parallel=True):
            latents, together = generate(pipe)
        difference = (latents - expected).abs().max()
        lines.append(f"guidance_parallel: {alone:.2f} s -> {together:.2f} s, largest difference {difference:.1g}")

    whole = {name: bytes_held(getattr(pipe, name)) for name in ("transformer", "text_encoder")}
    mindsd_kit.patch(pipe, "dense", shard_weights=True, guidance_parallel=True)
    latents, seconds = generate(pipe)
    lines.append(f"with shard_weights: {seconds:.2f} s, largest difference {(latents - expected).abs().max():.1g}")
    for name, size in whole.items():
        lines.append(f"{name}: this rank holds {bytes_held(getattr(pipe, name)) / size:.1%} of {size / 1e6:.0f} MB")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
