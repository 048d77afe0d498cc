"""One Wan video on several devices: `torchrun --nproc-per-node 2 examples/several_devices.py`."""

import os

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import export_to_video

import mindsd_kit

MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"

device = torch.accelerator.current_accelerator(check_available=True)
if device is not None:
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
vae = AutoencoderKLWan.from_pretrained(MODEL, subfolder="vae", dtype=torch.float32)
pipe = WanPipeline.from_pretrained(MODEL, vae=vae, dtype=torch.bfloat16).to(device or "cpu")

handle = mindsd_kit.patch(pipe, ulysses=int(os.environ["WORLD_SIZE"]))
same_noise_everywhere = torch.Generator().manual_seed(0)
frames = pipe("a cat walks through tall grass", num_frames=81, generator=same_noise_everywhere).frames[0]
if dist.get_rank() == 0:
    export_to_video(frames, "wan.mp4", fps=16)
    print(handle.report())
dist.destroy_process_group()
