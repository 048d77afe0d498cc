"""Records the launches and the memory of whatever runs inside a `with` block."""

import weakref
from typing import Any

import torch

from benchmarks.cost.launch import Launch, describe
from benchmarks.cost.upstream import TorchDispatchMode, body_of, tree_leaves, writes_values

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Counting(TorchDispatchMode):
    """Counts the work on one type of device. Our own operators run their real bodies, also on meta tensors.

    A meta tensor that the host reads counts as a wait, and gives zeros. Add a kernel that torch does not see to
    `launches` yourself.
    """

    def __init__(self, device_type: str = "meta") -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self.largest = 0  # bytes of the largest tensor that was made
        self.peak = 0  # the most bytes that such tensors held at once, results included
        self._device_type, self._held = device_type, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if body := body_of(func):
            with self:
                return body(*args, **kwargs)
        name = func.overloadpacket.__name__
        inputs = self._on_device((args, {key: value for key, value in kwargs.items() if key != "out"}))
        to_host = name == "_to_copy" and torch.device(kwargs.get("device") or args[0].device).type != self._device_type
        if inputs and (to_host or name == "_local_scalar_dense"):
            self.launches.append(Launch("read", inputs[0].nbytes, waits=True))
            if inputs[0].is_meta:
                args = (torch.zeros_like(args[0], device="cpu"), *args[1:])
            return func(*args, **kwargs)

        result = func(*args, **kwargs)
        outputs = self._on_device(result)
        known = {id(x.untyped_storage()) for x in self._on_device((args, kwargs))}
        fresh = [x for x in outputs if id(x.untyped_storage()) not in known]
        for x in fresh:
            self._hold(x.untyped_storage())
        if (fresh or writes_values(func)) and name not in _ALLOCATIONS and any(x.numel() for x in outputs):
            self.launches.append(describe(func, args, kwargs, inputs, outputs))
        return result

    def _on_device(self, values: Any) -> list[torch.Tensor]:
        return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.device.type == self._device_type]

    def _hold(self, storage: torch.UntypedStorage) -> None:
        size = storage.nbytes()
        self._held += size
        self.largest, self.peak = max(self.largest, size), max(self.peak, self._held)
        weakref.finalize(storage, self._release, size)

    def _release(self, size: int) -> None:
        self._held -= size
