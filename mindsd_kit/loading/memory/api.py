"""`place`: the memory plan for a pipeline that is loaded already."""

import logging
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from mindsd_kit.config import load_config
from mindsd_kit.errors import ArgumentError, ArgumentTypeError, brief, suggest
from mindsd_kit.loading import devices, ranks
from mindsd_kit.loading.memory import hardware, placement
from mindsd_kit.loading.memory.placer import Placer, held_on_device, is_placed_by_user, models_of
from mindsd_kit.loading.memory.plan import Plan
from mindsd_kit.loading.memory.planner import Planner
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.loading.pipelines import Parameters
from mindsd_kit.loading.spec import MAX_FRAMES, MAX_SIDE
from mindsd_kit.patching.patch_state import patch_of

logger = logging.getLogger("mindsd_kit.notes")

_LIMITS = {"height": MAX_SIDE, "width": MAX_SIDE, "num_frames": MAX_FRAMES}
_LIMITS |= {"num_images_per_prompt": 10_000, "num_videos_per_prompt": 10_000}


def place(
    pipe: Any, device: str | torch.device | None = None, memory: str | int | None = None, **call: Any
) -> Plan | None:
    """Use this in place of `pipe.to(device)`. It keeps on the device what fits, and streams the rest.

    A pipeline that you have moved or offloaded yourself is left alone. Call it again for a larger size, and
    after loading a LoRA or changing the patch.

    Args:
        pipe: a diffusers pipeline on the CPU, patched or not.
        device: None means the accelerator, if there is one.
        memory: the most to take of the device's memory, such as "24GB". None means what is free.
        call: arguments of the pipeline's call that tell the size, such as `height=720` and `num_frames=81`.

    Returns:
        The plan, whose `to_dict()` is what `mindsd plan --json` prints. None if no plan was made.
    """
    if isinstance(pipe, type) or not callable(pipe) or not isinstance(getattr(pipe, "components", None), Mapping):
        raise ArgumentTypeError(f"pipe={brief(pipe)} must be a whole diffusers pipeline")
    if not isinstance(device, str | torch.device | None):
        raise ArgumentTypeError(f"device={brief(device)} must be a name such as 'cuda:0', or a torch.device")
    limit = None if memory is None else hardware.parse_bytes(memory, "memory")
    workload = Workload.of(pipe, _checked_call(pipe, call))
    target, models = devices.pick_device(str(device or "auto")), models_of(pipe)
    target = target if target.index is not None else ranks.own_device(target)
    if is_placed_by_user(models):
        logger.warning("place: this pipeline has been moved or offloaded already, and is left as it is")
        return None
    if not hardware.can_plan_for(target, limit):
        pipe.to(target)
        return None
    present, room = patch_of(pipe), hardware.measure(target, limit, held_on_device(models))
    config = load_config(None) if present is None else present.config
    tiling = placement.is_tiled_by_user(models.get("vae")) or None
    placer = Placer(Planner(models, room, config, tiling, getattr(pipe, "config", None)), pipe)
    for model in models.values():
        vars(model)[placement.BY_CALL] = True
    return placer.retrying(lambda: placer.place_for(workload))


def _checked_call(pipe: Any, call: dict[str, Any]) -> dict[str, Any]:
    parameters = Parameters.of(pipe)
    if "frames" in call and not parameters.takes("frames"):
        if "num_frames" in call:
            raise ArgumentError("frames and num_frames both give the length; keep one")
        call["num_frames"] = call.pop("frames")
    for name, value in call.items():
        if not parameters.takes(name):
            raise ArgumentError(f"{type(pipe).__name__} takes no {brief(name)}; {suggest(name, parameters.named)}")
        if name in _LIMITS and value is not None:
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise ArgumentTypeError(f"{name}={brief(value)} must be a whole number")
            if not 1 <= int(value) <= _LIMITS[name]:
                raise ArgumentError(f"{name}={brief(value)} must be from 1 to {_LIMITS[name]}")
            call[name] = int(value)
    return call
