"""A checkpoint's pipeline on meta tensors. Its own code, diffusers' LoRA loader and `patch` can all check it."""

import contextlib
import inspect
import threading
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from mindsd_kit.attributes import overridden
from mindsd_kit.errors import ArgumentError
from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.recipe import Recipe

_CHECKING = threading.Lock()  # A server checks one request while it runs another.


class _InputsPassed(Exception):
    pass


def build_skeleton(checkpoint: Checkpoint, recipe: Recipe, ready: Mapping[str, Any]) -> Any:
    """None for a pipeline that cannot be built without weights, which is then checked only as it loads."""
    wanted = (name for name in checkpoint.parts if name not in (*ready, *recipe.unused))
    parts = {name: checkpoint.empty_model(name) for name in wanted} | dict(ready)
    with contextlib.suppress(Exception):
        if not isinstance(checkpoint.pipeline, type):
            pipeline = checkpoint.unloaded_copy()
            pipeline.register_components(**{name: part for name, part in parts.items() if part is not None})
            return pipeline
        if "cosmos_guardrail" in recipe.needs:  # Given None, Cosmos downloads its own.
            parts["safety_checker"] = torch.nn.Identity()
        parameters = inspect.signature(checkpoint.pipeline).parameters
        absent = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
        settings = {name: value for name, value in checkpoint.index.items() if value != [None, None]}
        given = absent | settings | parts
        return checkpoint.pipeline(**{name: value for name, value in given.items() if name in parameters})
    return None


def check_inputs(skeleton: Any, arguments: Mapping[str, Any]) -> None:
    """Runs the pipeline's call as far as its own `check_inputs`."""
    if (check := getattr(skeleton, "check_inputs", None)) is None:
        return
    problems = []

    def stop(*_: object, **__: object) -> NoReturn:
        raise _InputsPassed

    def check_and_stop(*args: Any, **kwargs: Any) -> NoReturn:
        try:
            check(*args, **kwargs)
        except ValueError as error:
            problems.append(error)
        stop()

    # Any other error may only mean that the pipeline reached for its weights.
    with (
        _CHECKING,
        overridden(skeleton, "check_inputs", check_and_stop),
        overridden(skeleton, "progress_bar", stop),
        contextlib.suppress(Exception),
    ):
        skeleton(**arguments)
    if problems:
        raise ArgumentError(f"{type(skeleton).__name__} refuses this request: {problems[0]}")
