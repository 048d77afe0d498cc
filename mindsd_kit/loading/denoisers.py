"""Loads a denoiser from safetensors a block at a time, so that its 16-bit weights never have to fit in memory."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from diffusers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFETENSORS_WEIGHTS_NAME
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file

from mindsd_kit import quantization
from mindsd_kit.loading import models
from mindsd_kit.loading.checkpoint import Checkpoint, Part
from mindsd_kit.loading.transformer_files import TransformerFile
from mindsd_kit.quantization.formats import StoredMatrix


def load(
    checkpoint: Checkpoint,
    name: str,
    dtype: torch.dtype,
    file: TransformerFile | None = None,
    quantize: str | None = None,
    loaded: models.Loaded | None = None,
) -> Any:
    """From the file, or else from the component's folder. None for a folder that only `from_pretrained` can read."""
    if file is not None:
        return file.load(checkpoint, dtype, quantize, loaded)
    part, config = checkpoint.parts[name], checkpoint.config(name)
    if "quantization_config" in config:
        return None
    tensors = {key: x for path in _weight_files(part) for key, x in load_file(path).items()}
    model = models.skeleton(part.find_class(), config, dtype)
    weights = {key: StoredMatrix(key, x) if x.ndim == 2 else x for key, x in tensors.items()}
    if models.first_misfit(model, weights):
        return None
    models.fill(model, weights, quantize, loaded)
    model.register_to_config(_name_or_path=os.path.join(part.repo, part.subfolder))
    return model


def skeleton(
    checkpoint: Checkpoint,
    name: str,
    dtype: torch.dtype,
    file: TransformerFile | None = None,
    quantize: str | None = None,
) -> Any:
    """The model as `load` will make it, on meta tensors. It needs only the config and the file's header."""
    if file is not None:
        return file.skeleton(checkpoint, dtype, quantize)
    model = models.skeleton(checkpoint.component_class(name), checkpoint.config(name), dtype)
    if quantize is not None:
        quantization.quantize_skeleton(model, quantize)
    return model


def _weight_files(part: Part) -> list[str]:
    if index := _fetch(part, SAFE_WEIGHTS_INDEX_NAME):
        names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    else:
        names = [SAFETENSORS_WEIGHTS_NAME]
    # As in diffusers, an index may name only files beside it.
    return [path for name in names if name == os.path.basename(name) and (path := _fetch(part, name))]


def _fetch(part: Part, name: str) -> str | None:
    if os.path.isdir(part.repo):
        return path if os.path.isfile(path := os.path.join(part.repo, part.subfolder, name)) else None
    try:
        return huggingface_hub.hf_hub_download(part.repo, name, subfolder=part.subfolder or None)
    except EntryNotFoundError:
        return None
