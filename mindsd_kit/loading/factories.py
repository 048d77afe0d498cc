"""`--pipeline module:function`."""

import functools
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from mindsd_kit.errors import ArgumentError, brief, suggest


def build(spec: str) -> Any:
    """Call the user's function. The module is found from the current folder, or given as a .py file."""
    module_name, _, function_name = spec.rpartition(":")
    label, folder = f"--pipeline {spec}", os.getcwd()
    if not (module_name and function_name):
        raise ArgumentError(f"{label}: write module:function, such as my_models:build")
    if module_name.endswith(".py"):
        file = Path(module_name).expanduser().absolute()
        module_name, folder = file.stem, str(file.parent)
    if folder not in sys.path:  # Unlike `python -m`, an installed command does not look in the current folder.
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise _failure(f"{label} cannot be imported", error) from None
    try:
        function: Any = functools.reduce(getattr, function_name.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise ArgumentError(f"{label}: {module!r} has no such function; {suggest(function_name, names)}") from None
    try:
        pipeline = function()
    except Exception as error:
        raise _failure(f"{label} failed when called without arguments", error) from None
    if not (callable(pipeline) and hasattr(pipeline, "components")):
        raise ArgumentError(f"{label} returned {brief(pipeline)}; return a diffusers pipeline")
    return pipeline


def _failure(problem: str, error: Exception) -> ArgumentError:
    """With the line of the user's code, since there will be no traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    users = next((frame for frame in frames if "importlib" not in frame.filename), None)
    place = f" at {users.filename}:{users.lineno}" if users else ""
    return ArgumentError(f"{problem}: {type(error).__name__}{place}: {error}")
