"""Text to image with FLUX.1, at a size where attention matters, and with a patch that is removed afterwards."""

import torch
from diffusers import FluxPipeline

import mindsd_kit

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
pipe = FluxPipeline.from_pretrained("black-forest-labs/FLUX.1-dev", dtype=torch.bfloat16).to(device)

with mindsd_kit.patch(pipe, "quality", dense_first_layers=4) as handle:
    pipe("a cat on a windowsill at dawn", height=2048, width=2048).images[0].save("flux.png")
print(handle.report())
