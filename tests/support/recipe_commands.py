"""The commands of docs/recipes.md, and what makes each small enough for a tiny folder."""

import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

from mindsd_kit.generation.io import encoding

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
COMMANDS = {
    name: shlex.split(words) for name, words in re.findall(r"^# (.+)\nmindsd (.+)", PAGE.replace("\\\n", ""), re.M)
}
_SMALLER = {
    "Wan Animate": "--arg segment_frame_length=9",
    "ChronoEdit": "",
    "MiniMax-H3": "",
    "FramePack": "--frames 9 --arg latent_window_size=3",
    "LTX-2": "--frames 9 --arg spatio_temporal_guidance_blocks=[1] --arg max_sequence_length=128",
    "Mochi": "--frames 7",
    "CogVideoX 1.5": "--frames 13",
    "CogVideoX 1.5 I2V": "--frames 13",
    "FLUX 3": "--arg max_new_tokens=4",
    "FLUX.1 Kontext": "--arg max_area=4096 --arg _auto_resize=false",
}


def on_folder(name, folder):
    words = list(COMMANDS[name])
    words[words.index("--model") + 1] = str(folder)
    is_video = not name.startswith(("FLUX", "Chroma", "Qwen", "Z-"))
    return [*words, "--steps=2", "--height=64", "--width=64", *_SMALLER.get(name, "--frames 9" * is_video).split()]


def write_inputs(folder):
    pixels = np.random.default_rng(0).random((10, 48, 48, 3))
    for name in ("cat.png", "mask.png"):
        Image.fromarray((pixels[0] * 255).astype(np.uint8)).save(folder / name)
    for name, frames in (("walk.mp4", 10), ("pose.mp4", 9), ("face.mp4", 9)):
        encoding.encode(encoding.Clip(pixels[:frames], 16), folder / name, ".mp4")
