"""Which model to load and how, apart from what to make with it. Needs no torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MAX_SEED = 2**63 - 1
MAX_STEPS = MAX_FRAMES = 10_000
MAX_SIDE = 16_384
MAX_GUIDANCE = 1000
MIN_FLOW_SHIFT, MAX_FLOW_SHIFT = 0.01, 1000


@dataclass(frozen=True)
class ModelSpec:
    """Each field is a flag of the commands, and a keyword of `Session`. Without a model, it means the demo model."""

    model: str | None = None
    pipeline: Any = None  # `module:function`, or in Python the pipeline itself
    transformer: Sequence[str] | None = None
    lora: Sequence[str] | None = None
    scheduler: str | None = None
    flow_shift: float | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    memory: str | int | None = None
    offload: bool = False
    vae_tiling: bool | None = None

    @property
    def is_demo(self) -> bool:
        return self.model is None and self.pipeline is None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_component(text: str) -> tuple[str | None, str]:
    """From `[component=]FILE`. The name of a file that exists is never split."""
    named = None if os.path.isfile(text) else re.fullmatch(r"(\w+)=(.*)", text, re.DOTALL)
    return (named[1].lower(), named[2]) if named else (None, text)
