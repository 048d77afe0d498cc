"""Finds the pipeline that is really calling a model.

A model does not know its pipelines: `from_pipe` and plain assignment share it silently. So the caller is looked up on
this thread's stack. Nothing else in the package reads the stack, and this only reads it.
"""

import sys
from types import FrameType
from typing import Any


def find_caller() -> tuple[Any, bool]:
    """The innermost pipeline that is being called, and True.

    Failing that, any other caller with a scheduler or None, and False: its call may be a whole loop or a single pass.
    """
    frame: FrameType | None = sys._getframe(1)
    other = None
    while frame is not None:
        # Before Python 3.13, reading a frame's variables keeps them alive, so no other function's are read.
        if frame.f_code.co_name == "__call__" and _has_scheduler(caller := frame.f_locals.get("self")):
            if hasattr(type(caller), "components") or hasattr(caller, "_mindsd_patch"):
                return caller, True
            other = caller if other is None else other
        frame = frame.f_back
    return other, False


def _has_scheduler(caller: object) -> bool:
    return hasattr(getattr(caller, "scheduler", None), "timesteps")
