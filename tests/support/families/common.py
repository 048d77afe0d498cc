"""What the families' tiny pipelines share."""

from typing import NamedTuple

import diffusers as d
import torch
from PIL import Image

from tests.support.pipelines import TEXT_LEN, WIDTH, Job

VIDEO, IMAGE, REAL_TEXT = (3, 6, 10), (1, 10, 14), 7
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
ROPE = (4, 6, 6)


class Expected(NamedTuple):
    grids: list  # of the first layer
    before: int = 0  # other tokens in front of them
    after: int = 0
    padding: int = 0  # masked keys
    layers: int = 2
    conditioning: tuple = ()  # frames of the first grid
    history: int = 0  # exact tokens in front of it, besides `before`


def absent(*numbers, **parts):
    names = [f"{part}{number}" for number in ("", *numbers) for part in ("tokenizer", "text_encoder")]
    return {**dict.fromkeys(["vae", *names]), "scheduler": d.FlowMatchEulerDiscreteScheduler(), **parts}


def prompt():
    return torch.randn(1, TEXT_LEN, WIDTH)


def prompt_mask(real=REAL_TEXT):
    return (torch.arange(TEXT_LEN) < real).long()[None]


def pixels(grid, space=16, time=4):
    frames = {"num_frames": (grid[0] - 1) * time + 1} if grid[0] > 1 else {}
    return {"height": grid[1] * space, "width": grid[2] * space, **frames}


def noise(*leading, grid, patch=2):
    return torch.randn(1, *leading, grid[1] * patch, grid[2] * patch)


def picture(height, width):
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())


def modular(blocks, **parts):
    """A modular pipeline that only denoises."""
    pipe = blocks.init_pipeline()
    guider = {"guider": d.ClassifierFreeGuidance(guidance_scale=1.0)} if "guider" in pipe.component_names else {}
    pipe.update_components(**parts, **guider)
    return pipe


class ModularJob(Job):
    def __call__(self, **changes):
        arguments = {name: x for name, x in {**self.arguments, **changes}.items() if name != "output_type"}
        return self.pipe(**arguments, generator=torch.Generator().manual_seed(1), output="latents")
