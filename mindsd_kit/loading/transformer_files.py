"""`--transformer`: a GGUF or safetensors file in place of a checkpoint's own transformer."""

import contextlib
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from mindsd_kit.errors import ArgumentError, MindsdError, suggest
from mindsd_kit.kernels.first_use import is_out_of_memory
from mindsd_kit.loading import models, upstream
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.loading.spec import split_component
from mindsd_kit.patching import versions
from mindsd_kit.quantization.formats import FormatError, stored_weights

# What diffusers' converters raise on the file of another model.
_MISFITS = (ValueError, LookupError, AttributeError, OSError, RuntimeError)


class TransformerFile(NamedTuple):
    path: Path
    component: str

    def __str__(self) -> str:
        return f"--transformer {self.path}"

    @property
    def is_gguf(self) -> bool:
        return self.path.suffix == ".gguf"

    def check(self, checkpoint: Checkpoint) -> None:
        """Reads the header, and of the tensors only the markers of their formats."""
        try:
            with self.path.open("rb") as file:
                is_gguf = file.read(4) == b"GGUF"
            if not is_gguf:
                with safe_open(self.path, "pt") as tensors:
                    keys = tensors.keys()
        except (OSError, SafetensorError) as error:
            fix = "give a whole .gguf or .safetensors file, and download it again if it was cut off"
            raise ArgumentError(f"{self} cannot be read ({error}); {fix}") from None
        if is_gguf != self.is_gguf:
            raise ArgumentError(f"{self}: diffusers knows GGUF files, and no others, by the ending .gguf; rename it")
        if is_gguf and not find_spec("gguf"):
            raise ArgumentError(f"{self} needs a package; run `pip install gguf`")
        if not is_gguf and any("lora" in key for key in keys):
            raise ArgumentError(f"{self} is a LoRA; give it as --lora")
        if not is_gguf:
            with self._explained(checkpoint):
                self._weights_for(self._empty_model(checkpoint, torch.float32))

    def load(
        self, checkpoint: Checkpoint, dtype: torch.dtype, quantize: str | None, loaded: models.Loaded | None
    ) -> Any:
        """Not by `from_single_file`, which drops the scales and rounds the parts that must stay in float32."""
        with out_of_memory_explained("choose a smaller file"), self._explained(checkpoint):
            if self.is_gguf:
                return self._load_gguf(checkpoint, dtype)
            model = self._empty_model(checkpoint, dtype)
            weights = self._weights_for(model)
        with out_of_memory_explained("choose a smaller file"), self._explained(checkpoint, misfits=()):
            models.fill(model, weights, quantize, loaded)
        return model

    def skeleton(self, checkpoint: Checkpoint, dtype: torch.dtype, quantize: str | None) -> Any:
        """The model as `load` will make it, on meta tensors. For a GGUF file, it is the model in `dtype`."""
        model = self._empty_model(checkpoint, dtype)
        if not self.is_gguf:
            models.fill(model, self._weights_for(model), quantize, on_meta=True)
        return model

    def _empty_model(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        return models.skeleton(checkpoint.component_class(self.component), checkpoint.config(self.component), dtype)

    def _weights_for(self, model: Any) -> models.Weights:
        """The file is mapped, and not read."""
        with safe_open(self.path, "pt") as file:
            weights = models.renamed(model, stored_weights(load_file(self.path), file.metadata()))
        if misfit := models.first_misfit(model, weights):
            raise ValueError(f"it has no {misfit}")
        return weights

    def _load_gguf(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        part = checkpoint.parts[self.component]
        options = {"config": part.repo, "subfolder": part.subfolder, **versions.dtype_argument(dtype)}
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        model = part.find_class().from_single_file(str(self.path), **options)
        if missing := [name for name, weight in model.named_parameters() if weight.is_meta]:
            raise ValueError(f"it lacks {missing[0]}")
        return model

    @contextlib.contextmanager
    def _explained(self, checkpoint: Checkpoint, misfits: tuple[type[Exception], ...] = _MISFITS) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise ArgumentError(f"{self}: {error}. Use another file of this model, such as a scaled FP8 one") from None
        except misfits as error:
            if isinstance(error, MindsdError) or is_out_of_memory(error):
                raise
            raise ArgumentError(
                f"{self}: diffusers cannot load it as the {checkpoint.classes[self.component]} of {checkpoint.model} "
                f"({' '.join(str(error).split())[:300]}); name the --model that the file was made from"
            ) from None


def parse(texts: Sequence[str], checkpoint: Checkpoint) -> list[TransformerFile]:
    files: dict[str, TransformerFile] = {}
    targets = [name for name in checkpoint.parts if name.startswith("transformer")]
    for text in texts:
        if checkpoint.model is None or not targets:
            raise ArgumentError(f"--transformer {text} needs a --model that has a transformer, for the other parts")
        component, name = split_component(text)
        file = TransformerFile(Path(name).expanduser(), component or min(targets))
        if file.component not in targets:
            raise ArgumentError(f"{file}: the model has no {component}; {suggest(component, targets)}")
        if file.component in files:
            raise ArgumentError(f"{file}: {file.component} is given twice; write transformer_2=FILE for a second one")
        if upstream.name_converter(checkpoint.component_class(file.component)) is None:
            kind = checkpoint.classes[file.component]
            raise ArgumentError(f"{file}: diffusers loads no single file as a {kind}; leave it out")
        file.check(checkpoint)
        files[file.component] = file
    return list(files.values())
