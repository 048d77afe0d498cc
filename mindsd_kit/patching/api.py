"""`patch`, `unpatch` and the handle."""

import dataclasses
import logging
import weakref
from collections.abc import Mapping
from typing import Any, Self

import torch

from mindsd_kit.config import Config, ConfigSource, load_config
from mindsd_kit.errors import ArgumentError, ConfigError, UnsupportedModelError, suggest
from mindsd_kit.patching import installing, seam, vision
from mindsd_kit.patching.families import family_of, unsupported
from mindsd_kit.patching.shapes import attention_shapes
from mindsd_kit.patching.site import Site
from mindsd_kit.patching.steps import StepTracker
from mindsd_kit.runtime.engine import Engine
from mindsd_kit.runtime.report import Report
from mindsd_kit.runtime.warmup import warm_up

logger = logging.getLogger("mindsd_kit")

# Which patch each model got last.
_OWNERS: "weakref.WeakKeyDictionary[torch.nn.Module, Engine]" = weakref.WeakKeyDictionary()


class Handle:
    """A patch in place. As a context manager, it removes the patch on exit."""

    def __init__(
        self,
        target: object,
        engine: Engine,
        steps: StepTracker | None,
        models: list[torch.nn.Module],
        notes: tuple[str, ...] = (),
    ) -> None:
        self._engine, self._manual_steps, self._notes = engine, steps, notes
        self._target, self._models = weakref.ref(target), weakref.WeakSet(models)
        for model in models:
            _OWNERS[model] = engine

    @property
    def config(self) -> Config:
        return self._engine.config

    def report(self) -> Report:
        """The latest generation."""
        report = self._engine.report()
        return dataclasses.replace(report, notes=self._notes + report.notes)

    def set_step(self, i: int, total: int) -> None:
        """For a bare model in a loop of your own: call once before each denoising step."""
        if self._manual_steps is None:
            raise ArgumentError(
                "set_step is for a bare diffusion model; a pipeline's steps come from its scheduler. "
                "For a loop of your own, use patch(pipe.transformer)"
            )
        self._engine.set_step(i, total)
        self._manual_steps.set_by_user = True

    def warmup(self) -> None:
        """Compile and check the attention kernels now, so that the first request does not wait for them.

        Call it once the model has its dtype and its device or offload. The model does not run, and the report,
        the step and torch's generator stay as they are. With `strict: true`, a kernel that cannot run raises here.
        """
        sites = {model: site for model in self._own_models() if (site := seam.installed_site(model))}
        if not sites:
            raise ArgumentError(
                "warmup needs a patch that is in place on a diffusion model; "
                "use the handle of the latest patch(), or for a vision encoder run the model once"
            )
        for model, site in sites.items():
            for shape in attention_shapes(model, site.family):
                warm_up(self.config, shape, site.name)

    def remove(self) -> None:
        """Undo this patch. A later patch that has replaced it stays."""
        _remove(self._target(), self._own_models())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _own_models(self) -> list[torch.nn.Module]:
        return [model for model in self._models if _OWNERS.get(model) is self._engine]


def patch(target: object, config: ConfigSource = None, **overrides: Any) -> Handle:
    """Make the self-attention of a diffusers pipeline, or of a bare model, sparse. Patching again replaces.

    On transformers' Swin and SAM-style vision encoders, it swaps in `layers.roll` and the relative-position
    attention instead. Those are exact, and take no config.

    Args:
        target: the pipeline or model. If this function raises, it is left as it was.
        config: a preset name, a YAML path, a dict or a Config. None means the `balanced` preset.
        overrides: config keys that replace the config's.
    """
    engine = Engine(load_config(config, **overrides))
    parts = _parts(target)
    is_bare = isinstance(target, torch.nn.Module)
    steps = StepTracker(engine, None if is_bare else target)
    sites = {
        part: Site(name, part, family, engine, steps) for name, part in parts.items() if (family := family_of(part))
    }
    if not sites and is_bare and vision.swappable(parts["transformer"]):
        if config is not None or overrides:
            raise ArgumentError(
                f"{type(target).__name__} only gets exact, faster operators, so it takes no config; call patch(model)"
            )
        encoder = parts["transformer"]
        return Handle(target, Engine(Config(method="dense")), None, [encoder], vision.install(encoder))
    if not sites:
        raise unsupported(type(parts.get("transformer", parts.get("unet", target))).__name__)
    # A component may be None, as the second expert is in Wan 2.1, and a config may serve both versions.
    names = [name for name, part in parts.items() if part is None or family_of(part)]
    for index, rule in enumerate(engine.config.rules):
        if rule.model is not None and rule.model not in names:
            raise ConfigError(f"rules[{index}].model: {rule.model!r} is not a model here; {suggest(rule.model, names)}")

    for model, site in sites.items():
        installing.check(target, model, site)
    with installing.offload_lifted(target, engine.config.ulysses):
        installing.replace_all(sites)
    patched = ", ".join(f"{site.name} ({type(model).__name__})" for model, site in sites.items())
    logger.info("patched %s with %r", patched, engine.config)
    return Handle(target, engine, steps if is_bare else None, list(sites))


def unpatch(target: object) -> None:
    """Undo `patch`. On a pipeline or model that is not patched, this does nothing."""
    _remove(target, [part for part in _parts(target).values() if isinstance(part, torch.nn.Module)])


def _remove(target: object, models: list[torch.nn.Module]) -> None:
    with installing.offload_lifted(target):
        for model in models:
            installing.uninstall(model)
            vision.uninstall(model)


def _parts(target: object) -> dict[str, Any]:
    """A pipeline's components by name, without torch.compile's wrappers."""
    parts = {"transformer": target} if isinstance(target, torch.nn.Module) else getattr(target, "components", None)
    if not isinstance(parts, Mapping):
        raise UnsupportedModelError(f"target must be a diffusers pipeline or model, not {type(target).__name__}")
    return {name: getattr(part, "_orig_mod", part) for name, part in parts.items()}
