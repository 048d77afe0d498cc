"""Shards a model's weights over the ranks with FSDP2, which gathers each block just before it runs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from mindsd_kit.upstream import finish_fsdp_setup

_MARK = "_mindsd_shards"
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Newer torch has renamed it.


def shard_count(model: object) -> int:
    """Over how many ranks `shard` has spread it, or 1."""
    return getattr(model, "__dict__", {}).get(_MARK, 1)


def shard(model: torch.nn.Module, mesh: DeviceMesh, ready: Callable[[], None]) -> None:
    """The weights move to the mesh's device one block at a time, so the model need never fit there whole.

    Args:
        ready: called before each collective, as `Group` does.
    """
    from torch.distributed.fsdp import fully_shard  # It takes a second to import.

    model.requires_grad_(False)  # FSDP2 takes a block of mixed dtypes only if it is frozen.
    # LoRAs stay whole, so that they can be changed. FSDP2 cannot shard a scalar.
    whole = {weight for name, weight in model.named_parameters() if "lora_" in name or weight.ndim == 0}
    units: list[Any] = [*dict.fromkeys(_blocks(model)), model]
    inside_blocks = {module for block in units[:-1] for module in block.modules()}
    for unit in units:
        for weight in unit.parameters():
            if type(weight) is torch.nn.Parameter:  # A sharded one is a DTensor.
                weight.data = weight.data.to(mesh.device_type if weight in whole else weight.device).contiguous()
        stock = type(unit)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        unit.set_custom_all_gather(_AllGather(ready))
        for name in ("__name__", "__qualname__", "__module__"):  # diffusers and transformers look classes up by name.
            setattr(type(unit), name, getattr(stock, name))
    finish_fsdp_setup(model)

    # Pipelines also call parts of a text encoder directly, such as its last norm.
    for module in model.modules():
        if module is not model and module not in inside_blocks and any(True for _ in module.parameters(recurse=False)):
            module.register_forward_pre_hook(functools.partial(_gather_outer_weights, model))
    model.register_forward_hook(functools.partial(_release, units), always_call=True)
    vars(model)[_MARK] = mesh.size()


def _blocks(owner: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The layers of the outermost lists. One without submodules may be read rather than called."""
    for child in owner.children():
        is_layer = type(child).forward is not torch.nn.Module.forward and any(True for _ in child.children())
        if isinstance(owner, torch.nn.ModuleList) and is_layer:
            yield child
        else:
            yield from _blocks(child)


@torch.compiler.disable
def _gather_outer_weights(model: Any, *_: object) -> None:
    model.unshard()  # This does nothing inside the model's own call.


@torch.compiler.disable
def _release(units: list[Any], model: object, args: object, output: object) -> None:
    """After an error, each rank may hold another block, and they would disagree about what to gather next."""
    for unit in units if output is None else ():
        unit.reshard()


class _AllGather:
    """FSDP2's own collective, with `ready` between the allocation and the exchange."""

    def __init__(self, ready: Callable[[], None]) -> None:
        self._ready = ready

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool) -> Any:
        self._ready()
        return _all_gather(output_tensor, input_tensor, group=group, async_op=async_op)
