"""`--transformer`: a GGUF or safetensors file in place of a checkpoint's own transformer."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from mindsd_kit.errors import ArgumentError, suggest
from mindsd_kit.loading import models, upstream
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.loading.spec import split_component
from mindsd_kit.patching import versions

# diffusers drops these scales, and would compute with the bare 8-bit numbers.
_SCALES = re.compile(r"\.(scale_weight|weight_scale)$|(^|\.)scaled_fp8$")


class TransformerFile(NamedTuple):
    path: Path
    component: str

    def __str__(self) -> str:
        return f"--transformer {self.path}"

    def check(self) -> None:
        """Reads only the header."""
        try:
            with self.path.open("rb") as file:
                is_gguf = file.read(4) == b"GGUF"
            if not is_gguf:
                with safe_open(self.path, "pt") as tensors:
                    keys = tensors.keys()
        except (OSError, SafetensorError) as error:
            raise ArgumentError(f"{self} cannot be read ({error}); give a .gguf or .safetensors file") from None
        if is_gguf != (self.path.suffix == ".gguf"):
            raise ArgumentError(f"{self}: diffusers knows GGUF files, and no others, by the ending .gguf; rename it")
        if is_gguf and not find_spec("gguf"):
            raise ArgumentError(f"{self} needs a package; run `pip install gguf`")
        if not is_gguf and any(map(_SCALES.search, keys)):
            raise ArgumentError(
                f"{self} holds scaled 8-bit weights, which diffusers misreads; use a GGUF file, or --quantize fp8"
            )
        if not is_gguf and any("lora" in key for key in keys):
            raise ArgumentError(f"{self} is a LoRA; give it as --lora")

    def load(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        part = checkpoint.parts[self.component]
        with out_of_memory_explained("choose a smaller file"):
            try:
                read = self._load_gguf if self.path.suffix == ".gguf" else self._load_safetensors
                model = read(checkpoint, dtype)
            except (ValueError, KeyError, IndexError, AttributeError, OSError, NotImplementedError) as error:
                reason = " ".join(str(error).split())[:300]
                raise ArgumentError(
                    f"{self}: diffusers cannot load it as the {part.class_name} of {checkpoint.model} ({reason}); "
                    "name the --model that the file was made from"
                ) from None
        return model

    def _load_gguf(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        part = checkpoint.parts[self.component]
        options = {"config": part.repo, "subfolder": part.subfolder, **versions.dtype_argument(dtype)}
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        model = part.find_class().from_single_file(str(self.path), **options)
        if missing := [name for name, weight in model.named_parameters() if weight.is_meta]:
            raise ValueError(f"it lacks {missing[0]}")
        return model

    def _load_safetensors(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        """`from_single_file` would round the parts that must stay in float32."""
        model = models.skeleton(checkpoint.component_class(self.component), checkpoint.config(self.component), dtype)
        tensors, wanted = load_file(self.path), model.state_dict()
        if not tensors.keys() >= wanted.keys():
            tensors = upstream.name_converter(type(model))(config=model.config, checkpoint=tensors)
        for name, like in wanted.items():
            if name not in tensors or tensors[name].shape != like.shape:
                raise ValueError(f"it has no {name} of shape {list(like.shape)}")
        models.fill(model, tensors)
        return model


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
        file.check()
        files[file.component] = file
    return list(files.values())
