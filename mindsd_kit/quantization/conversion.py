"""Chooses which layers of a denoiser become 8-bit, converts them one by one, and says what was done."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from mindsd_kit.models import family_of
from mindsd_kit.patching.blocks import blocks_of
from mindsd_kit.patching.features.weights_note import set_note
from mindsd_kit.quantization.linear import Linear8bit
from mindsd_kit.quantization.model_methods import wrap_methods
from mindsd_kit.quantization.rounding import CODE_TYPES, Rounded, round_weight, rounding_error

# Modulation scales every token, and is too small to gain. A LoRA's factors stay as they are, so that it can be changed.
_LEFT_ALONE = re.compile(r"norm|(^|[._])mod($|[._])|modulation|adaln|emb|lora_", re.IGNORECASE)
_SAMPLED_ROWS = 256
_OUTLIER = 1.5  # times the median error


def is_plain_linear(module: torch.nn.Module) -> bool:
    """A subclass's own `forward` would be lost."""
    return isinstance(module, torch.nn.Linear) and type(module).forward in (torch.nn.Linear.forward, Linear8bit.forward)


def sampled_rows(count: int) -> slice:
    return slice(None, None, max(count // _SAMPLED_ROWS, 1))


def most_spared(layers: int) -> int:
    """How many may be left in 16 bits for their error."""
    return max(layers // 50, 4)


class Conversion:
    """Call `measure` once, `convert` for each layer, and then `finish`.

    Attributes:
        storable: the linear layers of the blocks, which can keep a file's 8-bit weights.
        chosen: those of them that `kind` makes compute in 8 bits.
    """

    def __init__(self, model: torch.nn.Module, kind: str | None) -> None:
        self._model, self._kind, self._errors, self._spared = model, kind, dict[str, float](), list[str]()
        family = family_of(model)
        inner_names = {
            module: name
            for block in (blocks_of(model, family) if family else ())
            for name, module in block.named_modules()
        }
        self.storable: dict[str, Any] = {
            name: module for name, module in model.named_modules() if module in inner_names and is_plain_linear(module)
        }
        self.chosen = {
            name: layer for name, layer in self.storable.items() if kind and not _LEFT_ALONE.search(inner_names[layer])
        }

    def measure(self, sample: Callable[[str], torch.Tensor | Rounded]) -> None:
        """`sample` gives a layer's `sampled_rows`, so that the worst are known before any whole weight is read."""
        for name in self.chosen:
            rows = sample(name)
            if not self._is_ready(rows) and not (rows := _wide(rows)).is_meta:
                self._errors[name] = rounding_error(rows, CODE_TYPES[str(self._kind)])
        worst = sorted(self._errors, key=self._errors.__getitem__, reverse=True)[: most_spared(len(self._errors))]
        self._spared = [name for name in worst if self._errors[name] > _OUTLIER * self._median()]

    def convert(self, name: str, weight: torch.Tensor | Rounded, may_multiply: bool = True) -> torch.Tensor | None:
        """Makes the layer 8-bit with this weight. For one that stays as it is, returns the weight as a tensor."""
        multiplies = may_multiply and name in self.chosen and name not in self._spared
        if multiplies and not self._is_ready(weight):
            weight = round_weight(_wide(weight), CODE_TYPES[str(self._kind)])
        if isinstance(weight, Rounded) and name in self.storable:
            Linear8bit.convert(self.storable[name], weight, multiplies)
            return None
        return _wide(weight)

    def finish(self) -> None:
        if layers := [layer for layer in self.storable.values() if isinstance(layer, Linear8bit)]:
            wrap_methods(self._model)
            set_note(self._model, describe(layers) + self._errors_in_words())

    def _is_ready(self, weight: object) -> bool:
        return isinstance(weight, Rounded) and weight.code_type == CODE_TYPES.get(self._kind or "")

    def _median(self) -> float:
        return statistics.median(self._errors.values())

    def _errors_in_words(self) -> str:
        if not (kept := {name: error for name, error in self._errors.items() if name not in self._spared}):
            return ""
        worst = max(kept, key=kept.__getitem__)
        words = f"; their weights' rounding error is {self._median():.1%}, and at most {kept[worst]:.1%} ({worst})"
        return words + (f"; left as they were: {_listed(self._spared, self._errors)}" if self._spared else "")


def describe(layers: Iterable[Linear8bit]) -> str:
    counts = Counter((layer.code_type == torch.int8, layer.multiplies_in_8_bits) for layer in layers)
    return ", and ".join(
        f"{count} linear layers are {'quantised to' if multiplies else 'stored in'} {'int8' if is_integer else 'fp8'}"
        + ("" if multiplies else " and widened to run")
        for (is_integer, multiplies), count in counts.most_common()
    )


def _listed(names: Iterable[str], errors: Mapping[str, float]) -> str:
    return ", ".join(f"{name} ({errors[name]:.1%})" for name in names)


def _wide(weight: torch.Tensor | Rounded) -> torch.Tensor:
    return weight.widened(torch.float32) if isinstance(weight, Rounded) else weight
