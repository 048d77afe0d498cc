"""`patch`, `unpatch` and the handle."""

import contextlib
import logging
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch

from mindsd_kit import arguments
from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.errors import ArgumentError, ConfigError, suggest
from mindsd_kit.models import unsupported
from mindsd_kit.patching import installing, upstream, watching
from mindsd_kit.patching.blocks import attention_shapes, token_count
from mindsd_kit.patching.features import PIPELINE_FEATURES, vision
from mindsd_kit.patching.features.sparse_attention import why_dense
from mindsd_kit.patching.patch_state import Patch, patch_of
from mindsd_kit.patching.patched_model import PatchedModel, patched_model_of
from mindsd_kit.sparse.report import Report
from mindsd_kit.sparse.warmup import warm_up

logger = logging.getLogger("mindsd_kit")


class Handle:
    """A patch in place. As a context manager, it removes the patch on exit."""

    def __init__(self, target: object, patch: Patch) -> None:
        self._target, self._patch = weakref.ref(target), patch
        self._engine = patch

    @property
    def config(self) -> Config:
        return self._patch.config

    def report(self) -> Report:
        """The latest generation. A worker thread that has run one gets its own."""
        return self._patch.report()

    def set_step(self, i: int, total: int) -> None:
        """For a bare model in a loop of your own: call once before each denoising step."""
        if not self._patch.is_bare or any(patched.is_vision for patched in self._patch.patched_models.values()):
            raise ArgumentError(
                "set_step is for a bare diffusion model; a pipeline's steps come from its scheduler. "
                "For a loop of your own, use patch(pipe.transformer)"
            )
        self._patch.set_step(i, total)

    def warmup(self, *, height: int | None = None, width: int | None = None, num_frames: int | None = None) -> None:
        """Compile, check and time the attention kernels now, so that the first request does not wait for that.

        Call it once the model has its dtype and its device or offload. The model does not run, and the report,
        the step and torch's generator stay as they are. With `strict: true`, a kernel that cannot run raises here.
        An accelerator is timed for requests of the given size, which by default is the pipeline's own.
        """
        given = {"height": height, "width": width, "num_frames": num_frames}
        size = {name: arguments.integer(name, value, 1) for name, value in given.items() if value is not None}
        pipeline = None if self._patch.is_bare else self._target()
        if size and pipeline is None:
            raise ArgumentError(
                f"warmup needs a pipeline to turn {', '.join(size)} into tokens; patch that, or give no size"
            )
        patched_models = {model: each for model, each in _own_models(self._patch).items() if not each.is_vision}
        if not patched_models:
            raise ArgumentError(
                "warmup needs a patch that is in place on a diffusion model; "
                "use the handle of the latest patch(), or for a vision encoder run the model once"
            )
        for model, patched in patched_models.items():
            tokens = token_count(pipeline, model, size) if callable(pipeline) else 0
            for shape in attention_shapes(model, patched.family, self.config.ulysses, tokens):
                warm_up(self.config, shape, patched.name)
                for feature in patched.features:
                    feature.warm_up(model, shape)

    def remove(self) -> None:
        """Undo this patch. A later patch that has replaced it stays."""
        target, models = self._target(), _own_models(self._patch)
        if target is not None and (patch_of(target) is self._patch or (self._patch.is_bare and models)):
            watching.stop(target)
        installing.uninstall(*models)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch(target: object, config: ConfigSource = None, **overrides: Any) -> Handle:
    """Make the self-attention of a diffusers pipeline, or of a bare model, sparse. Patching again replaces.

    A denoiser of no known family gets the config's `replay` cache, and its attention stays dense.

    On transformers' Swin and SAM-style vision encoders, it swaps in `layers.roll` and the relative-position
    attention instead. Those are exact, and take no config.

    Args:
        target: the pipeline or model. If this function raises, it is left as it was.
        config: a preset name, a YAML path, a dict or a Config. None means the `balanced` preset.
        overrides: config keys that replace the config's.
    """
    is_bare = isinstance(target, torch.nn.Module)
    resolved, parts = load_config(config, **overrides), _parts(target)
    if is_bare and "decode" in overrides and resolved.decode == "fast":
        raise ConfigError(f"decode: a bare {type(target).__name__} has no VAE; remove it, or patch the pipeline")
    made = Patch(resolved, None if is_bare else target)
    patched_models = {
        part: installing.patched_model_for(name, part, family, made)
        for name, part in parts.items()
        if (family := installing.family_for(name, part, resolved))
    }
    if not patched_models and is_bare and vision.swappable(parts["transformer"]):
        if config is not None or overrides:
            raise ArgumentError(
                f"{type(target).__name__} only gets exact, faster operators, so it takes no config; call patch(model)"
            )
        made = Patch(Config(method="dense"), None)
        patched_models = {parts["transformer"]: vision.patched_model_for(parts["transformer"], made)}
    if not patched_models:
        raise unsupported(parts.get("transformer", parts.get("unet", target)))
    check_rules(made.config, [name for name, part in parts.items() if part is None or part in patched_models])

    made.features = [kind(made.config) for kind in PIPELINE_FEATURES if not is_bare and kind.wanted(made.config)]
    for feature in made.features:
        feature.check(target)
    with installing.applied(target, made, patched_models):
        watching.start(target, made)
    for model, patched in patched_models.items():
        if problem := why_dense(model, patched):
            logger.warning("%s", problem)
    made.left_alone.update(
        part for part in parts.values() if isinstance(part, torch.nn.Module) and part not in patched_models
    )
    names = ", ".join(f"{patched.name} ({type(model).__name__})" for model, patched in patched_models.items())
    logger.info("patched %s with %r", names, made.config)
    return Handle(target, made)


def check_rules(config: Config, names: list[str]) -> None:
    """`names` has the absent components too, such as Wan 2.1's second expert, since a config may serve both kinds."""
    for index, rule in enumerate(config.rules):
        if rule.model is not None and rule.model not in names:
            raise ConfigError(f"rules[{index}].model: {rule.model!r} is not a model here; {suggest(rule.model, names)}")


def unpatch(target: object) -> None:
    """Undo `patch`. On a pipeline or model that is not patched, this does nothing."""
    former = _own_models(present) if (present := patch_of(target)) else {}  # with models that were replaced since
    models = [*_parts(target).values(), *former]
    watching.stop(target)
    installing.uninstall(*models)


@contextlib.contextmanager
def set_aside(target: object) -> Iterator[None]:
    """Lifts the target's patch. Afterwards it is back, with its handle and its report."""
    present = patch_of(target)
    patched_models = {model: patched for model in _parts(target).values() if (patched := patched_model_of(model))}
    try:
        watching.stop(target)
        installing.uninstall(*patched_models)
        yield
    finally:
        unpatch(target)
        for model, patched in patched_models.items():
            installing.install(model, patched)
        if present is not None:
            watching.start(target, present)


def _own_models(patch: Patch) -> dict[torch.nn.Module, PatchedModel]:
    return {model: patched for model in patch.models if (patched := patched_model_of(model)) and patched.patch is patch}


def _parts(target: object) -> dict[str, Any]:
    """The components, without torch.compile's wrappers."""
    return {name: upstream.uncompiled(part) for name, part in watching.components(target).items()}
