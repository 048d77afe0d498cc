"""Short digests that tell whether a batch folder or a saved search still belongs to this model.

They are stored, so the same model must keep its digest from one release to the next.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from mindsd_kit.loading.checkpoint import Part
from mindsd_kit.loading.resolve import ResolvedSpec
from mindsd_kit.patching.upstream import adapter_settings, uncompiled

_VALUES_PER_TENSOR = 64  # Hashing all of a large model's weights would take minutes.
_CONFIG_FILES = ("config.json", "scheduler_config.json")


def digest(value: object) -> str:
    hashed = hashlib.sha256()
    for piece in _pieces(value):
        hashed.update(len(piece).to_bytes(8, "little") + piece)
    return hashed.hexdigest()[:16]


def pipeline_digest(pipe: Any) -> str:
    """Of a loaded pipeline as it will run, with its dtypes, settings and LoRAs."""
    parts = {name: _component(uncompiled(part)) for name, part in pipe.components.items()}
    return digest([type(pipe).__name__, _settings(getattr(pipe, "config", None)), parts])


def checkpoint_digest(resolved: ResolvedSpec) -> str | None:
    """Of a model as it is stored, or as the user's function built it. No flag counts, and nothing is loaded."""
    checkpoint = resolved.checkpoint
    if resolved.spec.is_demo:
        return None
    if checkpoint.model is None:  # Only the weights, since a library's upgrade changes the settings that it lists.
        parts = {name: uncompiled(part) for name, part in checkpoint.pipeline.components.items()}
        models = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
        return digest({name: _weights(dict(model.named_parameters())) for name, model in models.items()})
    unread = {*resolved.recipe.unused, *(file.component for file in resolved.transformer_files)}
    stored = {name: _stored(part) for name, part in checkpoint.parts.items() if name not in unread}
    return digest([_settings(checkpoint.index), stored])


def _stored(part: Part) -> object:
    """Of a hub repository, only what has been downloaded counts."""
    try:
        folder = next(_folders(part))
        settings = [_settings(json.loads(file.read_bytes())) for name in _CONFIG_FILES for file in folder.glob(name)]
        weights: dict[str, object] = {}
        # Both readers map the file, so only the sampled values are read.
        for file in list(folder.glob("*.safetensors")) or folder.glob("*model*.bin"):
            if len(file.suffixes) == 1:  # A variant, such as model.fp16.safetensors, is never loaded.
                is_pickle = file.suffix == ".bin"
                weights |= _weights(torch.load(file, "cpu", mmap=True) if is_pickle else load_file(file))
        return [settings, weights] if weights or any(settings) else None  # A tokenizer has neither.
    except Exception:  # Loading will say what is wrong with a missing or damaged file.
        return None


def _folders(part: Part) -> Iterator[Path]:
    """Where it may lie. The oldest checkpoints keep all of diffusers' components in their top folder."""
    for subfolder in (part.subfolder, *[""] * (part.library == "diffusers")):
        if os.path.isdir(part.repo):
            yield from filter(Path.is_dir, [Path(part.repo, subfolder)])
        else:
            cached = huggingface_hub.try_to_load_from_cache
            configs = (cached(part.repo, f"{subfolder}/{name}".lstrip("/")) for name in _CONFIG_FILES)
            yield from (Path(file).parent for file in configs if isinstance(file, str))


def _component(part: Any) -> object:
    described: list[object] = [type(part).__name__, _settings(getattr(part, "config", None))]
    if isinstance(part, torch.nn.Module):
        adapters = [setting for module in part.modules() for setting in adapter_settings(module)]
        described += [_weights(dict(part.named_parameters())), adapters]
    return described


def _settings(config: object) -> dict[str, object]:
    return {key: value for key, value in config.items() if key[0] != "_"} if isinstance(config, Mapping) else {}


def _weights(tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype, _some_values(tensor)) for name, tensor in tensors.items()}


def _some_values(weight: torch.Tensor) -> torch.Tensor | None:
    values = weight.data
    if values.is_meta or type(values) is not torch.Tensor:  # offloaded or quantised
        return None
    return values.flatten()[:: values.numel() // _VALUES_PER_TENSOR + 1].cpu()


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"%d items" % len(value)
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, torch.Generator):
        yield from _pieces(value.get_state())
    elif isinstance(value, torch.Tensor):
        yield repr((value.shape, value.dtype)).encode()
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | Image.Image):
        array = np.asarray(value)
        yield repr((array.shape, array.dtype)).encode()
        yield array.tobytes()
    else:  # An address differs from run to run.
        yield re.sub(r" at 0x[0-9a-f]+>", ">", ascii(value)).encode()
