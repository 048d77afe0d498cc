"""Loads the components of a `--model`: the small ones first, so that what will fail does so before the download."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import huggingface_hub
import torch
import transformers

from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.loading import denoisers
from mindsd_kit.loading.checkpoint import Checkpoint, Part, load_failure
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.loading.recipe import Recipe
from mindsd_kit.loading.transformer_files import TransformerFile
from mindsd_kit.models import FAMILIES
from mindsd_kit.patching import versions

_INSTALL = {"torchvision": "the torchvision that matches your torch, as pytorch.org lists it"}


def check_packages(checkpoint: Checkpoint, recipe: Recipe) -> None:
    if missing := [name for name in recipe.needs if not find_spec(name)]:
        fix = ", and ".join(_INSTALL.get(name, name) for name in missing)
        raise ArgumentError(f"--model {checkpoint.model}: {recipe.name} needs {' and '.join(missing)}; install {fix}")


def load_tokenizers(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Any]:
    """And processors. These are what needs further packages."""
    loaded = {}
    for name, part in checkpoint.parts.items():
        if part.library != "transformers" or not any(kind in part.class_name for kind in ("Tokenizer", "Processor")):
            continue
        replacement = recipe.tokenizer if name == "tokenizer" else None
        try:
            loaded[name] = getattr(transformers, replacement or part.class_name).from_pretrained(_folder_of(part))
            if loaded[name] is False:  # as transformers 4 answers a damaged spiece.model
                raise ValueError("its files are damaged; download them again")
        except Exception as error:  # Damaged files raise each library's own types.
            reason = " ".join(str(error).split())
            raise ArgumentError(
                f"--model {checkpoint.model}: its {name}, a {part.class_name}, does not load: {reason}"
            ) from None
    return loaded


def load_pipeline(
    checkpoint: Checkpoint,
    pipeline_class: Any,
    recipe: Recipe,
    dtypes: Mapping[str, torch.dtype],
    ready: Mapping[str, Any],
    files: Sequence[TransformerFile],
    quantize: str | None,
) -> Any:
    """Components that are `ready`, or that a file replaces, are not downloaded."""
    ready, by_name = dict(ready), {file.component: file for file in files}
    to_quantize = [
        x for x, kind in checkpoint.classes.items() if quantize and kind in FAMILIES and x not in recipe.unused
    ]
    with failures_explained(checkpoint):
        for name in [x for x in dict.fromkeys([*by_name, *to_quantize]) if x not in ready]:
            kind = quantize if name in to_quantize else None
            if model := denoisers.load(checkpoint, name, dtypes["default"], by_name.get(name), kind):
                ready[name] = model
        if isinstance(checkpoint.pipeline, type):
            return pipeline_class.from_pretrained(checkpoint.model, **ready, **versions.dtype_argument(dtypes))
        pipeline = checkpoint.unloaded_copy()
        # One by one, since `load_components` only logs a component that fails.
        for name in (name for name in checkpoint.parts if name not in (*ready, *recipe.unused)):
            is_model = issubclass((spec := pipeline.get_component_spec(name)).type_hint, torch.nn.Module)
            dtype = versions.dtype_argument(dtypes.get(name, dtypes["default"]))
            ready[name] = spec.load(**(dtype if is_model else {}))
        pipeline.update_components(**ready)
        return pipeline


@contextlib.contextmanager
def failures_explained(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        with out_of_memory_explained("give --memory a lower limit, or free some memory"):
            yield
    except MindsdError:
        raise
    except Exception as error:
        raise load_failure(checkpoint.model, error) from None


def _folder_of(part: Part) -> str:
    if os.path.isdir(part.repo):
        return os.path.join(part.repo, part.subfolder)
    # A repository's top folder may hold weights too.
    weights = ["*.safetensors", "*.bin", "*.gguf"]
    wanted = os.path.join(part.subfolder, "*")
    snapshot = huggingface_hub.snapshot_download(part.repo, allow_patterns=wanted, ignore_patterns=weights)
    return os.path.join(snapshot, part.subfolder)
