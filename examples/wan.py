"""Text to video with Wan 2.1."""

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import export_to_video

import mindsd_kit

MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
vae = AutoencoderKLWan.from_pretrained(MODEL, subfolder="vae", dtype=torch.float32)
pipe = WanPipeline.from_pretrained(MODEL, vae=vae, dtype=torch.bfloat16).to(device)

handle = mindsd_kit.patch(pipe)
frames = pipe("a cat walks through tall grass", height=480, width=832, num_frames=81).frames[0]
export_to_video(frames, "wan.mp4", fps=16)
print(handle.report())
