"""Tells whether a finished row is still what the prompts file and the flags ask for.

Fingerprints are stored in results files. A new input may only count when it is set, or every old row would be redone.
"""

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mindsd_kit.config.checked import clean_keys
from mindsd_kit.config.loading import preset_files
from mindsd_kit.config.yaml_file import read_yaml
from mindsd_kit.generation.io.media import pictures_in
from mindsd_kit.generation.request import Request
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.spec import ModelSpec, split_component

_ONLY_HOW = ("decode", "ulysses", "compile", "guidance_parallel", "shard_weights")


def of_requests(
    requests: Sequence[Request],
    spec: ModelSpec,
    config: str,
    argument_files: Sequence[Path] = (),
    quality: int | None = None,
) -> list[str]:
    """How a row is computed does not count (device, dtype, offload...): changing that gets a failed row through."""
    content = functools.cache(_content)

    def of_loras(loras: Iterable[Lora]) -> list[tuple[object, ...]] | None:
        return [(content(path), part, *[strength] * (strength != 1)) for path, part, strength in loras] or None

    def of_request(request: Request) -> dict[str, Any]:
        files = {key: content(path) for key, path in request.settings().items() if isinstance(path, Path)}
        return {
            **request.settings(),
            **files,
            "lora": common["lora"] if request.lora is None else of_loras(request.lora),
        }

    folder = spec.model and Path(spec.model).expanduser()
    extras = [pair.partition("=") for pair in sorted(requests[0].arg or ())]
    transformers = map(split_component, spec.transformer or ())
    common = {
        "model": str(folder.resolve()) if folder and folder.is_dir() else spec.model,
        "pipeline": spec.pipeline,
        "transformer": [(part, content(Path(file).expanduser())) for part, file in transformers] or None,
        "lora": of_loras(map(Lora.parse, spec.lora or ())),
        "scheduler": spec.scheduler and spec.scheduler.strip().lower(),
        "flow_shift": spec.flow_shift,
        "fps": requests[0].fps,
        "quality": quality,
        "arg": extras or None,
        "arg_images": [content(Path(file).expanduser()) for key, _, file in extras if key.endswith("image")] or None,
        "arg_files": sorted(map(content, argument_files)) or None,
        "config": _config_as_written(config),
    }
    return [_digest(common | of_request(request)) for request in requests]


def _config_as_written(config: str) -> object:
    """Not as resolved, since an upgrade may change the presets and the defaults."""
    if config.lower() in preset_files():
        return config.lower()
    keys = clean_keys(read_yaml(Path(os.path.expanduser(config))).data)
    return {key: value for key, value in keys.items() if key not in _ONLY_HOW}


def _content(path: Path) -> str:
    try:
        if path.is_dir():
            return _digest({"frames": [_content(file) for file in pictures_in(path) if file.is_file()]})
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        pass
    return "unreadable"  # The row will fail, and say why.


def _digest(inputs: dict[str, Any]) -> str:
    given = {name: value for name, value in inputs.items() if value is not None}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:32]
