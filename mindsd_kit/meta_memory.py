"""Counts the memory that code would take, by running it on tensors that have shapes and no data."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mindsd_kit import upstream

# From an operator's first two inputs and its output, to the bytes that it takes only while it runs.
Workspace = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], int]


def no_workspace(first: torch.Tensor, second: torch.Tensor, output: torch.Tensor) -> int:
    return 0


def peak_of(run: Callable[[], object], attention: Workspace = no_workspace, linear: Workspace = no_workspace) -> int:
    """The most bytes that the meta tensors made by `run` hold at once."""
    counter = _Counter()
    with torch.inference_mode(False), torch.no_grad(), counter, _Kernels(counter, attention, linear):
        run()
    return counter.peak


class _Counter(upstream.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0
        self._layouts: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def borrow(self, size: int) -> None:
        self.peak = max(self.peak, self.held + size)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _tensors_in([args, list((kwargs or {}).values())])
        if func is upstream.SCALAR_READ and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is torch.ops.aten.index.Tensor and _is_one_mask(args[1]):
            # Models sort their text by a mask and its inverse, so each takes half.
            result = args[0].new_empty((len(args[0]) // 2, *args[0].shape[1:]))
        else:
            result = self._run(func, args, kwargs or {}, inputs)
        known = {id(x.untyped_storage()) for x in inputs}
        for storage in (x.untyped_storage() for x in _tensors_in(result) if x.is_meta):
            if id(storage) not in known:
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        # A convolution's input and output are copied to and from the layout that its kernel wants.
        self.borrow(args[0].nbytes + result.nbytes if func is torch.ops.aten.convolution.default else 0)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        """torch works out most shapes in slow Python, and a VAE asks for the same ones in every frame."""
        key = func, _signature([args, list(kwargs.items())])
        if key in self._layouts:
            shape, strides, dtype = self._layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        is_tensor = isinstance(result, torch.Tensor) and result.is_meta
        if is_tensor and all(result.untyped_storage() is not x.untyped_storage() for x in inputs):
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result

    def _release(self, size: int) -> None:
        self.held -= size


class _Kernels(TorchFunctionMode):
    """Stands in for the fused kernels, where meta tensors would take another path."""

    def __init__(self, counter: _Counter, attention: Workspace, linear: Workspace) -> None:
        super().__init__()
        self._counter, self._attention, self._linear = counter, attention, linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            return self._attend(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is functional.linear:
            self._counter.borrow(self._linear(args[0], args[1], result))
        return result

    def _attend(self, query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> torch.Tensor:
        output = torch.empty_like(query)
        is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
        bias = attn_mask.numel() * query.element_size() if is_boolean else 0
        self._counter.borrow(max(bias, self._attention(query, key, output)))
        return output


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _signature(value: Any) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return type(value), value


def _is_one_mask(indices: list[torch.Tensor | None]) -> bool:
    return len(indices) == 1 and (mask := indices[0]) is not None and mask.is_meta and mask.dtype == torch.bool
