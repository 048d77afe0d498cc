"""Which pipeline to load, and how to call it. Each field is a flag of the commands. Needs no torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

MAX_SEED = 2**63 - 1
MAX_STEPS = MAX_FRAMES = 10_000
MAX_SIDE = 16_384
MAX_GUIDANCE = 1000


@dataclass(frozen=True)
class PipelineOptions:
    model: str | None = None
    pipeline: str | None = None
    transformer: list[str] | None = None
    lora: list[str] | None = None
    prompt: str | None = None
    negative_prompt: str | None = None
    image: Path | None = None
    video: Path | None = None
    seed: int = 0
    steps: int | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    guidance: float | None = None
    flow_shift: float | None = None
    fps: float | None = None
    arg: list[str] | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    offload: bool = False
    vae_tiling: bool | None = None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_component(text: str) -> tuple[str | None, str]:
    """From `[component=]FILE`. The name of a file that exists is never split."""
    named = None if os.path.isfile(text) else re.fullmatch(r"(\w+)=(.*)", text, re.DOTALL)
    return (named[1].lower(), named[2]) if named else (None, text)
