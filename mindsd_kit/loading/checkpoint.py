"""What a checkpoint's index and configs say about it. Only those small files are read."""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import accelerate
import diffusers

from mindsd_kit.errors import ArgumentError
from mindsd_kit.models import FAMILIES, family_of
from mindsd_kit.patching import upstream


class Part(NamedTuple):
    """Where a component is stored."""

    library: str
    class_name: str
    repo: str  # a folder or a hub id
    subfolder: str

    def find_class(self) -> Any:
        """None for the classes that lie beside a pipeline's code."""
        is_known = self.library in ("diffusers", "transformers")
        return getattr(importlib.import_module(self.library), self.class_name, None) if is_known else None

    def load_config(self) -> dict[str, Any]:
        """The oldest checkpoints keep every component's files in their top folder."""
        kind = self.find_class()
        try:
            return kind.load_config(self.repo, subfolder=self.subfolder)
        except OSError as error:
            try:
                return kind.load_config(self.repo)
            except OSError:
                raise error from None


class Checkpoint:
    def __init__(self, model: str | None, pipeline: Any, index: Mapping[str, Any], parts: dict[str, Part]) -> None:
        """`pipeline` is a class, or an object: the user's own, or a modular one whose components are not loaded."""
        self.model, self.pipeline, self.index, self.parts = model, pipeline, index, parts
        path = Path(os.path.abspath(model or os.sep))
        self.name = path.parents[1].name if path.parent.name == "snapshots" else path.name  # as in the hub's cache
        self.pipeline_class: type = pipeline if isinstance(pipeline, type) else type(pipeline)
        kind = self.pipeline_class.__name__
        self.label = "the demo model" if kind == "DemoPipeline" else kind  # for messages
        self.classes = {name: part.class_name for name, part in parts.items()}
        self._configs: dict[str, Mapping[str, Any]] = {}

    @classmethod
    def of(cls, pipeline: Any) -> Self:
        present = {name: part for name, part in pipeline.components.items() if part is not None}
        parts = {name: Part("", type(part).__name__, "", "") for name, part in present.items()}
        return cls(None, pipeline, getattr(pipeline, "config", {}), parts)

    @classmethod
    def read(cls, model: str) -> Self:
        if not os.path.isdir(model) and (os.path.exists(model) or model.startswith((".", os.sep))):
            is_weights = model.lower().endswith((".gguf", ".safetensors"))
            hint = ", and this file as --transformer" * is_weights
            raise ArgumentError(f"--model {model} is not a folder; give a diffusers folder or a hub id{hint}")
        try:
            index, is_modular = _read_index(model)
            pipeline = getattr(diffusers, index["_class_name"], None)
            if pipeline is not None and is_modular:
                pipeline = _unloaded(pipeline, model)
        except (OSError, ValueError, KeyError, AttributeError, TypeError, ImportError) as error:
            raise load_failure(model, error) from None
        if pipeline is None:
            raise ArgumentError(
                f"--model {model} is a {index['_class_name']}, which diffusers {diffusers.__version__} does not have; "
                "run `pip install --upgrade diffusers`, or load it in a --pipeline of your own"
            )
        return cls(model, pipeline, index, _modular_parts(pipeline) if is_modular else _listed_parts(model, index))

    @property
    def has_family(self) -> bool:
        """Whether a denoiser is of a known family. If none is, attention cannot be sparse."""
        if self.model is None:
            return any(family_of(upstream.uncompiled(part)) for part in self.pipeline.components.values())
        return any(name in FAMILIES for name in self.classes.values())

    def unloaded_copy(self) -> Any:
        """Of a modular pipeline."""
        return _unloaded(self.pipeline_class, str(self.model))

    def empty_model(self, name: str) -> Any:
        """A stored component with its weights on the meta device. None if diffusers and transformers lack its class."""
        part, kind = self.parts[name], self.component_class(name)
        if not isinstance(kind, type):
            return None
        try:
            with accelerate.init_empty_weights():
                if part.library == "diffusers":
                    return kind.from_config(self.config(name)) if hasattr(kind, "from_config") else None
                if not hasattr(kind, "config_class"):  # a tokenizer or a processor
                    return None
                return kind(kind.config_class.from_pretrained(part.repo, subfolder=part.subfolder))
        except ArgumentError:
            raise
        except Exception as error:  # A damaged config raises anything.
            raise load_failure(self.model, error) from None

    def component_class(self, name: str) -> Any:
        if name not in self.parts:
            return None
        return self.parts[name].find_class() if self.model else type(getattr(self.pipeline, name))

    def config(self, name: str) -> Mapping[str, Any]:
        """Of one of diffusers' components. It is empty where there is no such component."""
        if name not in self.parts:
            return {}
        if self.model is None:
            return getattr(getattr(self.pipeline, name), "config", {})
        if name not in self._configs:
            part = self.parts[name]
            try:
                self._configs[name] = part.load_config()
            except (OSError, ValueError, AttributeError) as error:
                raise load_failure(self.model, error) from None
        return self._configs[name]


def load_failure(model: str | None, error: Exception) -> ArgumentError:
    return ArgumentError(f"--model {model} does not load as a diffusers pipeline (a folder or a hub id): {error}")


def _read_index(model: str) -> tuple[dict[str, Any], bool]:
    """The index, and whether it is a modular one. A repository that has both loads as a standard pipeline."""
    try:
        return diffusers.DiffusionPipeline.load_config(model), False
    except OSError as error:
        try:
            return diffusers.ModularPipeline.load_config(model), True
        except OSError:
            raise error from None


def _unloaded(pipeline_class: type, model: str) -> Any:
    """FLUX 3 rewrites its prompt with a language model from another repository, which an index may leave out."""
    pipeline = pipeline_class(pretrained_model_name_or_path=model)
    blocks = pipeline.blocks
    if "prompt_upsampler" in _modular_parts(pipeline) or not blocks.sub_blocks.pop("prompt_upsampler", None):
        return pipeline
    return pipeline_class(blocks, model)


def _listed_parts(model: str, index: dict[str, Any]) -> dict[str, Part]:
    entries = {name: entry for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    return {
        name: Part(library, kind, model, name) for name, (library, kind) in entries.items() if isinstance(kind, str)
    }


def _modular_parts(pipeline: Any) -> dict[str, Part]:
    specs = map(pipeline.get_component_spec, pipeline.pretrained_component_names)
    return {
        spec.name: Part(spec.type_hint.__module__.split(".")[0], spec.type_hint.__name__, repo, spec.subfolder or "")
        for spec in specs
        if (repo := spec.pretrained_model_name_or_path) and spec.type_hint
    }
