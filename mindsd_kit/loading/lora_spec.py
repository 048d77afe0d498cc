"""A LoRA as a flag or a row names it: `[component=]FILE[:STRENGTH]`. Needs no torch."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from mindsd_kit.errors import ArgumentError, brief
from mindsd_kit.loading.spec import split_component

_MAX_STRENGTH = 100


class Lora(NamedTuple):
    path: Path
    component: str | None  # None is the first denoiser
    strength: float = 1.0

    @classmethod
    def parse(cls, text: str, folder: Path = Path()) -> "Lora":
        def find(name: str) -> Path:
            return folder / os.path.expanduser(name)

        component, name = (None, text) if os.path.isfile(find(text)) else split_component(text)
        file, colon, number = name.rpartition(":")
        has_strength = colon and not os.path.isfile(find(name)) and os.path.isfile(find(file))
        lora = cls(find(file), component, read_strength(number, text)) if has_strength else cls(find(name), component)
        try:
            with safe_open(lora.path, "numpy"):
                return lora
        except (OSError, ValueError, SafetensorError) as error:
            raise ArgumentError(f"--lora {text} cannot be read ({error}); give a .safetensors file") from None

    def __str__(self) -> str:
        component = f"{self.component}=" if self.component else ""
        return f"{component}{self.path}" + f":{self.strength:g}" * (self.strength != 1)


def read_strength(number: str, text: str) -> float:
    if found := re.fullmatch(r"\s*([-+]?(?:\d+[.,]?\d*|\.\d+))\s*(%?)\s*", number):
        strength = float(found[1].replace(",", ".")) / (100 if found[2] else 1)
        if abs(strength) <= _MAX_STRENGTH:
            return strength
    raise ArgumentError(
        f"--lora {text}: {brief(number)} is no strength; write a number such as 0.7, within ±{_MAX_STRENGTH}"
    )
