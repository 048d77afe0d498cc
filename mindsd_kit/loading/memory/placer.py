"""Keeps a loaded pipeline placed for the request at hand, and steps down when it runs out of memory."""

import gc
import logging
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch

from mindsd_kit.errors import OutOfMemoryError
from mindsd_kit.loading.devices import out_of_memory_explained
from mindsd_kit.loading.memory import hardware, placement, upstream, weights
from mindsd_kit.loading.memory.hardware import format_bytes
from mindsd_kit.loading.memory.plan import Plan, room_for_activations
from mindsd_kit.loading.memory.planner import Planner, stage_of
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.parallel.checks import ranks_per_job
from mindsd_kit.patching.upstream import uncompiled
from mindsd_kit.vae import FastDecoder, limit_memory

logger = logging.getLogger("mindsd_kit.notes")

T = TypeVar("T")


def models_of(pipeline: Any) -> dict[str, Any]:
    """Each once, even if it is there under two names."""
    found = {uncompiled(part): name for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return {name: model for model, name in found.items()}


def is_placed_by_user(models: Mapping[str, Any]) -> bool:
    """Moved to a device, sharded, or offloaded in any of diffusers' ways. bitsandbytes loads onto a device unasked."""
    others = [model for model in models.values() if not placement.is_ours(model)]
    return any(
        upstream.has_group_offload(model)
        or any(map(upstream.accelerate_hook, model.modules()))
        or not (weights.foreign_quantization(model) or all(x.is_cpu for x in model.parameters()))
        for model in others
    )


def held_on_device(models: Mapping[str, Any]) -> int:
    return sum(weights.sizes_of(x for model in models.values() for x in weights.tensors_of(model) if not x.is_cpu))


def checked_plan(planner: Planner, workload: Workload) -> Plan:
    """A limit that the user has stated holds. Otherwise the estimate may be what is wrong, so the plan is tried."""
    plan = planner.plan(workload)
    if not plan.fits and not planner.has_stepped_down(workload):
        problem = f"{workload} does not fit in {format_bytes(plan.hardware.memory)} on {plan.hardware.device}"
        problem += "" if plan.hardware.is_cpu else f" and {format_bytes(plan.hardware.host_memory)} on the host"
        if plan.hardware.is_stated and plan.device_bytes > plan.hardware.memory:
            raise OutOfMemoryError(f"{problem}; {planner.least_change(workload)}")
        logger.warning(f"by the memory plan, {problem}; trying anyway. If it fails, {planner.least_change(workload)}")
    return plan


class Placer:
    def __init__(self, planner: Planner, pipeline: Any) -> None:
        self.planner, self._pipeline = planner, pipeline
        planner.adopt(models_of(pipeline), upstream.never_offloaded(pipeline))
        self.plan: Plan | None = None
        self._workload: Workload | None = None

    def place_for(self, workload: Workload) -> Plan:
        """A request gets the same plan whatever ran before it. Weights move only if that differs from the last."""
        self._workload = None
        plan, self._workload = checked_plan(self.planner, workload), workload
        is_plain = plan.is_resident and plan.tiles == bool(self.planner.tiling)
        if not is_plain and str(plan) != str(self.plan):
            logger.info(f"To fit in {format_bytes(plan.hardware.memory)}: {plan}")
        self._apply(plan)
        return plan

    def retrying(self, run: Callable[[], T]) -> T:
        """If `run` runs out of memory, this frees more for the component that did, and runs it once more."""
        try:
            return run()
        except OutOfMemoryError as error:
            # One rank cannot start over alone, since the others wait for it in a collective.
            if ranks_per_job(self.planner.config) > 1 or self._workload is None:
                raise
            failed, workload, message = self._running_at(error), self._workload, str(error)
        # The error is gone by now, and with it the frames that held the activations.
        if not self._step_down(workload, failed):
            raise OutOfMemoryError(message)
        return run()

    def _step_down(self, workload: Workload, failed: Collection[str]) -> bool:
        planner, before = self.planner, self.plan
        if hasattr(planner.models.get("vae"), "clear_cache"):
            planner.models["vae"].clear_cache()  # Wan's keeps gigabytes of features when a decode ends early.
        gc.collect()
        placement.free_cached(planner.hardware.device)
        planner.step_down(workload, failed)
        # Another program may have taken memory since it was measured.
        now = hardware.measure(planner.hardware.device, held=held_on_device(planner.models))
        planner.hardware = planner.hardware._replace(memory=min(planner.hardware.memory, now.memory))
        plan = planner.plan(workload)
        if before is not None and _is_same(plan, before):
            return False
        logger.warning(f"out of memory in {' or '.join(failed)}; trying once more, with {plan}")
        self._apply(plan)
        return True

    def _apply(self, plan: Plan) -> None:
        before, models, self.plan = self.plan, self.planner.models, None  # None until all of it is carried out
        if before is None or not _is_same(plan, before):
            with out_of_memory_explained(f"{plan.hardware.device} cannot take the weights; try a lower --memory"):
                placement.apply(plan, self._pipeline, models)
        if self.planner.tiling is None and plan.tiles != models["vae"].use_tiling:
            placement.set_tiling(models["vae"], plan.tiles)
        if "vae" in models:  # `decode: fast` would otherwise take all that is free.
            limit_memory(models["vae"], room_for_activations(plan, "vae") if plan.hardware.is_stated else None)
        self.plan = plan

    def _running_at(self, error: BaseException | None) -> list[str]:
        """The component that the error came from. Where there is none, the denoisers had too little room."""
        owners = {id(module): name for name, model in self.planner.models.items() for module in model.modules()}
        while error is not None:
            for frame, _ in traceback.walk_tb(error.__traceback__):
                caller = frame.f_locals.get("self")  # The fast decode runs copies of the VAE's modules.
                name = "vae" if isinstance(caller, FastDecoder) else owners.get(id(caller))
                if name and stage_of(name, self.planner.models[name]) != "denoise":
                    return [name]
            error = error.__context__
        return [name for name, model in self.planner.models.items() if stage_of(name, model) == "denoise"]


def _is_same(one: Plan, other: Plan) -> bool:
    return (one.places, one.tiles) == (other.places, other.tiles)
