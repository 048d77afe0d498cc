"""Train the demo model: `python -m benchmarks.train_demo OUTPUT_DIR`. Run it again to resume."""

import argparse
import math
import time
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import save_file

from benchmarks.demo_scenes import random_scenes
from mindsd_kit.demo.model import FRAMES, SIZE, build_transformer

SEED = 0
# (steps, frames drawn from each clip, batch). Attention is quadratic, so most steps see a few frames.
STAGES = ((2750, 2, 8), (1100, 4, 4), (200, 8, 2), (100, 16, 2))
NOISE_TO_SIGNAL = (0.3, 25.0)  # for one frame; more frames tell more, so the top grows with them
MAX_SHAKE = 0.35
CHECKPOINT_EVERY = 250


def clip_loss(model: WanTransformer3DModel, frame_count: int, batch: int) -> torch.Tensor:
    """Flow-matching loss on some frames of new clips, each frame keeping its true position."""
    frames = torch.randperm(FRAMES)[:frame_count].sort().values
    low, high = math.log(NOISE_TO_SIGNAL[0]), math.log(NOISE_TO_SIGNAL[1] * frame_count**0.5)
    ratio = torch.exp(low + (high - low) * (torch.arange(batch) + torch.rand(batch)) / batch)
    sigma = ratio / (1 + ratio)
    # From noise alone, frames need each other only in a narrow band of noise levels. Steadying a shaky clip
    # needs them at all levels, and lets the model correct its own mistakes as it generates.
    scenes = random_scenes(frames, shake=MAX_SHAKE * torch.rand(batch) * (ratio / 3).clamp(max=1))
    noisy = torch.lerp(scenes.shaky, torch.randn_like(scenes.shaky), sigma.view(-1, 1, 1, 1, 1))

    whole_clip = torch.empty(1, 1, FRAMES, SIZE, SIZE)
    rotary = tuple(table.unflatten(1, (FRAMES, -1))[:, frames].flatten(1, 2) for table in model.rope(whole_clip))
    with model.rope.register_forward_hook(lambda *_: rotary), torch.autocast("cpu", torch.bfloat16):
        predicted = model(torch.cat([noisy, scenes.coordinates], dim=1), sigma * 1000, scenes.text).sample
    # Errors are tiny at low noise, but that is where outlines become sharp.
    weight = 1 + 10 * frame_count**0.5 / (ratio + 1)
    return (weight * (predicted.float() - scenes.steady).square().mean(dim=(1, 2, 3, 4))).mean()


def build_optimizers(model: WanTransformer3DModel) -> list[torch.optim.Optimizer]:
    hidden = {name: p for name, p in model.named_parameters() if name.startswith("blocks.") and p.ndim == 2}
    others = [p for name, p in model.named_parameters() if name not in hidden]
    return [
        torch.optim.Muon(list(hidden.values()), lr=3e-3, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=2e-3, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def train(folder: Path) -> None:
    torch.manual_seed(SEED)
    model = build_transformer()
    model.compile_repeated_blocks(dynamic=False)
    optimizers = build_optimizers(model)
    peak_rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    schedule = [(frames, batch) for steps, frames, batch in STAGES for _ in range(steps)]

    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        done, random_state, *states = torch.load(checkpoint)
        torch.set_rng_state(random_state)
        for part, state in zip([model, *optimizers], states, strict=True):
            part.load_state_dict(state)

    losses, started = [], time.monotonic()
    for step, (frames, batch) in enumerate(schedule[done:], start=done + 1):
        loss = clip_loss(model, frames, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, peak in zip(optimizers, peak_rates, strict=True):
            optimizer.param_groups[0]["lr"] = peak * min(step / 100, 1, 0.01 + 1.5 * (1 - step / len(schedule)))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if step % CHECKPOINT_EVERY == 0:
            partial = folder / "checkpoint.partial"
            torch.save([step, torch.get_rng_state(), *(part.state_dict() for part in [model, *optimizers])], partial)
            partial.replace(checkpoint)
            print(f"step {step}: loss {sum(losses) / len(losses):.4f}, {time.monotonic() - started:.0f} s", flush=True)
            losses.clear()
    save_file({name: weight.half() for name, weight in model.state_dict().items()}, folder / "weights.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where checkpoints and weights.safetensors go")
    train(parser.parse_args().folder)
