"""Short digests that tell whether a saved search still belongs to this pipeline and these calls."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from mindsd_kit.config import Config
from mindsd_kit.patching.upstream import adapter_settings, uncompiled

_VALUES_PER_TENSOR = 64  # Hashing all of a large model's weights would take minutes.
_FIRST_KEYS = {
    *("version", "method", "options", "sparsity", "max_error", "min_tokens", "backend", "strict", "rules", "cache"),
    *("dense_first_steps", "dense_last_steps", "dense_first_layers", "ulysses"),
}


def digest(value: object) -> str:
    hashed = hashlib.sha256()
    for piece in _pieces(value):
        hashed.update(len(piece).to_bytes(8, "little") + piece)
    return hashed.hexdigest()[:16]


def config_digest(config: Config) -> str:
    """A key that came after 0.1.0 counts only where it is set, so that a state of that release is recognised."""
    keys, defaults = config.to_dict(), Config().to_dict()
    return digest({key: value for key, value in keys.items() if key in _FIRST_KEYS or value != defaults[key]})


def pipeline_digest(pipe: Any) -> str:
    parts = {name: _component(uncompiled(part)) for name, part in pipe.components.items()}
    return digest([type(pipe).__name__, _settings(pipe), parts])


def _component(part: Any) -> object:
    if not isinstance(part, torch.nn.Module):
        return [type(part).__name__, _settings(part)]
    weights = {name: (tensor.shape, tensor.dtype, _some_values(tensor)) for name, tensor in part.named_parameters()}
    adapters = [setting for module in part.modules() for setting in adapter_settings(module)]
    return [type(part).__name__, _settings(part), weights, adapters]


def _settings(part: object) -> dict[str, object]:
    config = getattr(part, "config", None)
    return {key: value for key, value in config.items() if key[0] != "_"} if isinstance(config, Mapping) else {}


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
