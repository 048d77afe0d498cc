"""Peak host memory from the last denoising step to the finished .mp4, for a short and a long video. Linux only.

python -m benchmarks.streaming [--side 128] [--vae-width 4] [--only session]
"""

import argparse
import ctypes
import multiprocessing
import re
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch

from mindsd_kit import Session
from mindsd_kit.generation.io import encoding

_M_MMAP_THRESHOLD = -3


def build(vae_width: int) -> Any:
    """Wan's VAE with random weights, whose real width is 96, behind a tiny denoiser."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers.AutoencoderKLWan(base_dim=vae_width).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(**sizes).eval(),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(way: str, frames: int, side: int, vae_width: int) -> float:
    """The peak above what the process held at the last step."""
    pipe, held = build(vae_width), []

    def last_step(*_: object) -> dict[str, Any]:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        held.append(megabytes("VmRSS"))
        return {}

    call: dict[str, Any] = {"prompt_embeds": torch.randn(1, 4, 8), "num_inference_steps": 1, "guidance_scale": 1}
    call |= {"num_frames": frames, "height": side, "width": side}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "clip.mp4")
        if way == "session":
            Session(pipe, "dense").generate(**call, output=output, on_step=last_step)
        else:
            encoding.encode(encoding.Clip(pipe(**call, callback_on_step_end=last_step).frames[0]), output, ".mp4")
    return megabytes("VmHWM") - held[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--vae-width", type=int, default=4)
    parser.add_argument("--frames", type=int, nargs="+", default=[17, 161])
    parser.add_argument("--only", nargs="+", choices=["stock", "session"], default=["stock", "session"])
    given = parser.parse_args()
    # Otherwise glibc keeps freed tensors in its heap, which moves the peak by 100 MB from one run to the next.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)
    for way in given.only:
        for frames in given.frames:
            with multiprocessing.get_context("fork").Pool(1) as pool:  # A new process, so that none reuses a heap.
                peak = pool.apply(measure, (way, frames, given.side, given.vae_width))
            print(f"{way:8} {frames:4} frames {peak:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
