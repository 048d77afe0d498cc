"""Puts a patch's features on its models, all or none, and takes them off again."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mindsd_kit.config import Config
from mindsd_kit.models import Family, family_of, is_denoiser, unknown
from mindsd_kit.patching import entry
from mindsd_kit.patching.features import FEATURES
from mindsd_kit.patching.features.sharded_weights import check_shard_count
from mindsd_kit.patching.features.sparse_attention import asks_for_sparse_attention
from mindsd_kit.patching.patch_state import Patch
from mindsd_kit.patching.patched_model import PatchedModel, patched_model_of

PatchedModels = Mapping[torch.nn.Module, PatchedModel]


def family_for(name: str, part: Any, config: Config) -> Family | None:
    """None for a component that is not patched. A denoiser needs no family, unless sparse attention is all it gets."""
    if family := family_of(part):
        return family
    has_a_use = config.cache is not None or not asks_for_sparse_attention(config)
    return unknown.without_attention(part) if has_a_use and is_denoiser(name, part) else None


def patched_model_for(name: str, model: torch.nn.Module, family: Family, patch: Patch) -> PatchedModel:
    patched = PatchedModel(name, model, family, patch)
    patched.features = [kind(patched) for kind in FEATURES if kind.wanted(patch.config)]
    return patched


@contextlib.contextmanager
def applied(target: object, patch: Patch, patched_models: PatchedModels) -> Iterator[None]:
    """Replace the models' present patches. On any error, also in the `with` block, they are back."""
    for model, patched in patched_models.items():
        check_shard_count(patched.name, model, patch.config)
        for feature in patched.features:
            feature.check(target, model, patched_model_of(model))
    with contextlib.ExitStack() as undo:
        for model, patched in patched_models.items():
            if (present := patched_model_of(model)) is not None:
                uninstall(model)
                undo.callback(install, model, present)
            for feature in patched.features:
                feature.prepare(target, model)
            install(model, patched)
            undo.callback(uninstall, model)
        yield
        undo.pop_all()
    for model, patched in patched_models.items():
        patch.patched_models[patched.name] = patched
        patch.models.add(model)


def install(model: torch.nn.Module, patched: PatchedModel) -> None:
    with contextlib.ExitStack() as undo:
        undo.callback(entry.remove, model)
        entry.install(model, patched)
        for feature in patched.features:
            undo.callback(feature.remove, model)
            feature.install(model)
        undo.pop_all()


def uninstall(*models: Any) -> None:
    """One feature's failure does not leave the others behind."""
    with contextlib.ExitStack() as undo:
        for model in dict.fromkeys(filter(patched_model_of, models)):
            patched = vars(model)["_mindsd_patched"]
            undo.callback(entry.remove, model)
            for feature in patched.features:
                undo.callback(feature.remove, model)
            undo.callback(patched.patch.end_loop)
