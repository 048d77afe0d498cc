"""Turns the keywords of `Session` and of its `generate` into a spec and a request."""

import dataclasses
import os
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from mindsd_kit.config.checked import BadKey
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief, suggest
from mindsd_kit.generation.request import ALIASES, Request
from mindsd_kit.loading.lora_spec import Lora
from mindsd_kit.loading.spec import ModelSpec

_REQUEST_KEYS = Request.model_fields.keys() - {"file", "line", "name", "arg", "arguments"}


def spec_of(model: Any, options: dict[str, Any]) -> ModelSpec:
    fields = {field.name: field for field in dataclasses.fields(ModelSpec) if field.name not in ("model", "pipeline")}
    given = {}
    for name, value in options.items():
        if name not in fields:
            raise ArgumentTypeError(f"Session takes no {brief(name)}; {suggest(name, fields)}")
        if value is not None:
            given[name] = _option(fields[name], value)
    if isinstance(model, ModelSpec):
        return dataclasses.replace(model, **given)
    if model is None or isinstance(model, str | os.PathLike):
        return ModelSpec(None if model is None else os.fspath(model), **given)
    if not (callable(model) and hasattr(model, "components")) or isinstance(model, type):
        raise ArgumentTypeError(f"model={brief(model)} must be a hub id, a folder or a diffusers pipeline")
    return ModelSpec(pipeline=model, **given)


def request_of(request: Request | str | None, settings: dict[str, Any]) -> Request:
    """A keyword that is none of a request's own goes to the pipeline's call."""
    if isinstance(request, Request):
        if settings:
            raise ArgumentError(f"{min(settings)} is given beside a whole request; put it in the request")
        return request
    own: dict[str, Any] = {} if request is None else {"prompt": request}
    arguments = {}
    for written, value in settings.items():
        key = ALIASES.get(written, written)
        if key in own:
            raise ArgumentError(f"{key} is given twice; keep one")
        if key not in _REQUEST_KEYS or (key == "image" and isinstance(value, list)):
            arguments[written] = value
        elif value is not None:
            own[key] = tuple(map(Lora.parse, _texts(key, value))) if key == "lora" else value
    try:
        return Request(**own, arguments=arguments)
    except BadKey as error:
        raise ArgumentError(f"{error.path[0]}: {error.problem}") from None


def _option(field: Any, value: object) -> Any:
    if field.name in ("lora", "transformer"):
        return _texts(field.name, value)
    if isinstance(value, torch.device | torch.dtype):
        value = str(value).removeprefix("torch.")
    try:
        return TypeAdapter(field.type).validate_python(value, strict=True)
    except ValidationError as error:
        raise ArgumentTypeError(f"{field.name}={brief(value)} is not valid; {error.errors()[0]['msg']}") from None


def _texts(name: str, value: object) -> list[str]:
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise ArgumentTypeError(f"{name}={brief(value)} must be a path, or a list of paths")
    return [os.fspath(item) for item in items]
