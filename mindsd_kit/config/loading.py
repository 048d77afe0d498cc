"""Turns a preset, a file or a dict, with overrides, into a Config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindsd_kit.config import values
from mindsd_kit.config.checked import BadKey, clean_keys
from mindsd_kit.config.schema import Config
from mindsd_kit.config.yaml_file import read_yaml
from mindsd_kit.errors import ArgumentTypeError, ConfigError, brief, suggest

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None

DEFAULT_PRESET = "balanced"


def preset_files() -> dict[str, Path]:
    folder = Path(__file__).resolve().parents[1] / "presets"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def load_config(source: ConfigSource = None, /, **overrides: Any) -> Config:
    """A validated, frozen config.

    Args:
        source: a preset name, a YAML path, a dict or a Config. None means the `balanced` preset.
        overrides: config keys that replace the source's.
    """
    overrides = clean_keys(overrides)
    if "extends" in overrides:
        raise BadKey(("extends",), f"cannot be an override; pass {brief(overrides['extends'])} as the config itself")
    if isinstance(source, Config):
        return Config(**{**dict(source), **overrides})
    if isinstance(source, Mapping):
        return _resolve(source, overrides)

    path = _locate(DEFAULT_PRESET if source is None else source)
    document = read_yaml(path)
    try:
        config = _resolve(document.data, overrides)
    except BadKey as error:
        if error.path and error.path[0] in overrides:
            raise
        raise ConfigError(f"{path}:{document.line_of(error.path)}: {error}") from None
    if config.cache is not None and "cache" not in overrides and path in preset_files().values():
        config.cache.mark_as_from_preset()
    return config


def _locate(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"config={brief(source)} must be a preset name, a YAML path, a dict or a Config")
    presets = preset_files()
    if isinstance(source, str) and source.lower() in presets:
        return presets[source.lower()]
    path = os.path.expanduser(source)
    if not os.path.exists(path):
        raise ConfigError(f"config {os.fspath(source)[:500]!r} is no file and no preset; {suggest(source, presets)}")
    return Path(path)


def _resolve(data: object, overrides: dict[str, Any]) -> Config:
    keys = clean_keys(data)
    base: dict[str, Any] = {}
    if "extends" in keys:
        extends = keys.pop("extends")
        try:
            preset = values.choice(extends, preset_files())
        except ValueError as error:
            raise BadKey(("extends",), f"{brief(extends)} is not a preset; {error}") from None
        base = dict(load_config(preset))
    config = Config(**{**base, **keys})  # A wrong value is refused even where an override hides it.
    return Config(**{**dict(config), **overrides}) if overrides else config
