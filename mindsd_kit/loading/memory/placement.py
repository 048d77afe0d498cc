"""Carries a plan out on a pipeline's components."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device

from mindsd_kit.loading.memory import disk, upstream, weights
from mindsd_kit.loading.memory.moving import BlockStream, Visit, to_host
from mindsd_kit.loading.memory.plan import Plan

_PLACED, _TILED = "_mindsd_placed", "_mindsd_tiled"  # Marks that tell our doing from the user's.
BY_CALL = "_mindsd_placed_by_call"


def apply(plan: Plan, pipeline: Any, models: Mapping[str, torch.nn.Module]) -> None:
    """Also in place of an earlier plan. A pipeline that has only ever been resident gets no hook."""
    earlier = {name: turn for name, model in models.items() if (turn := turn_of(model))}
    for name, model in models.items():
        vars(model)[_PLACED] = True
        if name in earlier:
            earlier[name].detach_hook(model)
    is_on_host = all(x.is_cpu for model in models.values() for x in model.parameters())
    if plan.is_resident and is_on_host and not plan.hardware.is_cpu:
        pipeline.to(plan.hardware.device)  # A pipeline of the user's may move more than its models.
    # Those that leave go first, to make room.
    for name in sorted(models, key=lambda name: plan.places[name].stays):
        settle_model(plan, name, models[name])
    if plan.is_resident and not earlier:
        return
    turns: dict[str, Turn] = {}
    for name, model in models.items():  # A pipeline learns its device from these hooks only if every model has one.
        turns[name] = Turn(plan, name, model, turns)
        if name in earlier:
            upstream.replace_accelerate_hook(model, turns[name])
        else:
            add_hook_to_module(model, turns[name])


def settle_model(plan: Plan, name: str, model: torch.nn.Module) -> None:
    if not plan.places[name].stays:
        for part, tensors in weights.parts_of(model).items():
            settle(plan, name, part, tensors)
    elif not plan.hardware.is_cpu and any(x.is_cpu for x in weights.tensors_of(model)):
        model.to(plan.hardware.device)


def settle(plan: Plan, name: str, part: str, tensors: Sequence[torch.Tensor]) -> None:
    """Puts one part of a component where it rests. Loading does this as each block is read."""
    place = plan.places[name]
    if place.stays:
        if not plan.hardware.is_cpu:
            upstream.weight_group(tensors, plan.hardware.device).onload_()
        return
    to_host(tensors)
    if part in place.on_disk:
        disk.move_to_disk(tensors)
        disk.release(tensors)
    elif part in place.pinned:
        for x in tensors:
            if upstream.inner_tensors(x) is None:
                x.data = x.data.pin_memory()


def turn_of(model: torch.nn.Module) -> "Turn | None":
    hook = upstream.accelerate_hook(model)
    return hook if isinstance(hook, Turn) else None


def is_ours(model: torch.nn.Module) -> bool:
    """Whether a plan has placed it, and no offload has been enabled since."""
    is_offloaded = upstream.has_group_offload(model) or (upstream.accelerate_hook(model) and not turn_of(model))
    return _PLACED in vars(model) and not is_offloaded


def was_placed_by_call(model: torch.nn.Module) -> bool:
    """Whether the user's own call of `place` has made it take turns. A session leaves that as it is."""
    return BY_CALL in vars(model) and turn_of(model) is not None


def set_tiling(vae: Any, tiles: bool) -> None:
    (vae.enable_tiling if tiles else vae.disable_tiling)()
    vars(vae)[_TILED] = tiles


def is_tiled_by_user(vae: Any) -> bool:
    return getattr(vae, "use_tiling", False) and not vars(vae).get(_TILED)


def free_cached(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


class Turn(ModelHook):
    """Makes room for a component and brings it to the device, when it is called.

    It is a hook of accelerate's kind, as model offload's is: pipelines read their device from it, and a VAE's
    `encode` and `decode` run it.
    """

    def __init__(self, plan: Plan, name: str, model: torch.nn.Module, turns: Mapping[str, "Turn"]) -> None:
        self.execution_device, self._place = plan.hardware.device, plan.places[name]
        self.swaps = not self._place.stays
        self._model, self._turns = model, turns
        self._visit: Visit | None = None
        blocks = weights.blocks_by_name(model)
        self._streamed = [block for part, block in blocks.items() if part in self._place.streamed]
        self.stream = (
            BlockStream(list(blocks.values()), self._streamed, self.execution_device) if self._streamed else None
        )

    @torch.compiler.disable
    def pre_forward(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if sum(self._turns[name].leave() for name in self._place.evicts):
            free_cached(self.execution_device)
        if self.swaps and self._visit is None:
            self._visit = Visit(self._model, self._streamed, self.execution_device)
        if self.stream is not None:
            self.stream.begin_pass()
        # A pipeline may have put the inputs where it last saw the weights.
        return send_to_device((args, kwargs), self.execution_device) if self.swaps else (args, kwargs)

    @torch.compiler.disable
    def post_forward(self, module: torch.nn.Module, output: Any) -> Any:
        if self.stream is not None:
            self.stream.drop()
        return output

    def detach_hook(self, module: torch.nn.Module) -> torch.nn.Module:
        self.leave()
        if self.stream is not None:
            self.stream.remove()
            self.stream = None
        return module

    def leave(self) -> bool:
        """Whether it was on the device."""
        if self._visit is None:
            return False
        if self.stream is not None:
            self.stream.drop()
        self._visit.end()
        self._visit = None
        if self.execution_device.type == "cpu":
            disk.release(weights.tensors_of(self._model))
        return True
