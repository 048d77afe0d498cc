"""What one operator call asks of a device, from the shapes of its tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.cost.ai_core import runs_on_ai_core

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_COPIES = {"copy", "clone", "_to_copy"}
_OVERWRITES = {"copy", "fill", "zero"}
_READ_ONLY_SHAPES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_LOOKUPS = {"index_select", "index", "gather"}
_SORTS = {"sort", "topk", "kthvalue", "median"}
_SCATTERS = {"scatter", "scatter_add", "scatter_reduce", "index_put", "index_copy", "index_add"}
_SHORTEST_RUN = 32  # bytes; a lookup of shorter runs goes element by element


class Launch(NamedTuple):
    name: str
    moved: int = 0  # bytes read and written
    flops: int = 0  # in matrix products
    unit: str = "half"  # which rate those run at: half, float or attention
    sorted_elements: int = 0
    single_elements: int = 0  # looked up or stored one at a time
    # What CANN adds: it makes inputs contiguous and of one dtype first, and sends what its cores lack to the AI CPU.
    staged: int = 0  # bytes
    ai_cpu_elements: int = 0
    dtype: torch.dtype | None = None  # of the result
    waits: bool = False  # the host reads the result


def describe(
    operator: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> Launch:
    """The launch of an ATen operator. `inputs` lacks what is passed as `out`."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    read = [] if name in _READ_ONLY_SHAPES else inputs[1:] if name in _OVERWRITES else inputs
    sizes, written = [_stored_bytes(x) for x in read], sum(x.nbytes for x in outputs)
    result, single = outputs[0], 0
    if name in _LOOKUPS:
        sizes[0] = result.nbytes
        single = result.numel() if _run_bytes(name, args) < _SHORTEST_RUN else 0
    elif operator.overloadpacket.__name__ == "index_copy_" and args[1] == 0 and _run_bytes(name, args) >= _SHORTEST_RUN:
        sizes[0], written = 0, inputs[-1].nbytes  # CANN's ScatterUpdate writes whole rows in place.
    elif name in _SCATTERS or name == "searchsorted":
        single = inputs[-1].numel() if name != "scatter" else inputs[1].numel()
    on_ai_cpu = not runs_on_ai_core(name, args, kwargs, inputs, result)
    return Launch(
        name,
        moved=sum(sizes) + written,
        flops=2 * result.numel() * inputs[-1].shape[-2] if name in _PRODUCTS else 0,
        unit="float" if name in _PRODUCTS and inputs[-1].element_size() > 2 else "half",
        sorted_elements=inputs[0].numel() if name in _SORTS else 0,
        single_elements=single,
        staged=0 if name in _COPIES else _staged_bytes(name, read, result),
        ai_cpu_elements=max(x.numel() for x in (*inputs, *outputs)) if on_ai_cpu else 0,
        dtype=result.dtype,
    )


def _stored_bytes(x: torch.Tensor) -> int:
    """An expanded axis is read once."""
    return x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


def _run_bytes(name: str, args: Sequence[Any]) -> int:
    """How much of the source one index fetches."""
    source = args[0]
    last_indexed = source.ndim if name == "gather" else len(args[1]) if name == "index" else args[1] % source.ndim + 1
    return int(source.element_size() * math.prod(source.shape[last_indexed:]))


def _staged_bytes(name: str, inputs: Sequence[torch.Tensor], result: torch.Tensor) -> int:
    staged = 0 if result.is_contiguous() else 2 * result.nbytes
    for x in inputs:
        if not (x.is_contiguous() or (name in _PRODUCTS and x.ndim > 1 and x.mT.is_contiguous())):
            staged += 2 * x.nbytes
        if x.is_floating_point() and result.is_floating_point() and x.dtype != result.dtype and x.ndim:
            staged += 2 * x.numel() * max(x.element_size(), result.element_size())
    return staged
