"""A model of a GPU's memory and streams, for diffusers' own offload code to run against. It computes on the CPU.

It is strict where a real one is silent: a copy on a side stream holds NaN until that stream is waited for, and
freeing its memory while kernels that read it are queued is an error.
"""

import contextlib
import weakref
from collections import Counter
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from mindsd_kit.loading import devices

DEVICE = torch.device("cuda", 0)
_USES_WEIGHTS = (torch.nn.functional.linear, torch.nn.functional.embedding, torch.conv2d, torch.conv3d)


class PretendGpu(TorchFunctionMode):
    def __init__(self, monkeypatch, memory=10**12):
        super().__init__()
        self.held, self.peak, self.uploaded, self.downloaded = Counter(), Counter(), 0, 0
        self.faults, self.before_use, self.is_strict = [], lambda weight: None, True
        self._places = {}  # by storage: "device" or "pinned"
        self._in_flight, self._of_side_stream, self._read_by_queued = [], set(), set()
        self._is_on_side_stream, self._is_current = False, False
        cuda = {
            "Stream": lambda: SimpleNamespace(synchronize=self._finish_copies),
            "current_stream": lambda: SimpleNamespace(synchronize=self._finish_kernels),
            "stream": lambda _: self._with("_is_on_side_stream"),
            "device": lambda _: self._with("_is_current"),
            "mem_get_info": lambda _: (memory - self.held["device"], memory),
            "is_bf16_supported": lambda **_: True,
            "get_rng_state": lambda _: None,
            "set_rng_state": lambda *_: None,
            **dict.fromkeys(["memory_reserved", "memory_allocated", "current_device", "empty_cache"], lambda *_: 0),
        }
        for name, value in cuda.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(devices, "pick_device", lambda name: torch.device("cpu") if name == "cpu" else DEVICE)
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda check_available=False: None if check_available else DEVICE
        )

    def holds(self, tensor):
        return self._places.get(id(tensor.untyped_storage())) == "device"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == torch.Tensor.is_cpu.__get__:
            return func(*args) and not self.holds(args[0])
        if func is torch.Tensor.is_pinned:
            return self._places.get(id(args[0].untyped_storage())) == "pinned"
        if func is torch.Tensor.pin_memory:
            return self._allocate(args[0].clone(), "pinned")
        if func in _USES_WEIGHTS and isinstance(weight := args[1], torch.nn.Parameter) and not weight.is_meta:
            self.before_use(weight)
            assert self.holds(weight) or not self.is_strict, "a weight was used while it was on the host"
            self._read_by_queued.add(id(weight.untyped_storage()))
        moves = func is torch.Tensor.to
        result = func(*(map(_on_cpu, args) if moves else args), **{name: _on_cpu(x) for name, x in kwargs.items()})
        if moves and any(_on_cpu(x) is not x for x in (*args[1:], kwargs.get("device"))):
            return result if self.holds(result) else self._upload(result)
        if (func is torch.Tensor.cpu or (moves and kwargs.get("non_blocking") is False)) and self.holds(result):
            self.downloaded += result.nbytes
            return result.clone()
        return result

    def _upload(self, source):
        copy = self._allocate(source.detach().clone(), "device")
        self.uploaded += copy.nbytes
        if self._is_on_side_stream:
            assert self._is_current, "the copy was ordered on another device's streams"
            assert self._places.get(id(source.untyped_storage())) == "pinned", "a copy from pageable memory blocks"
            self._in_flight.append((weakref.ref(copy.untyped_storage()), copy.untyped_storage().clone()))
            self._of_side_stream.add(id(copy.untyped_storage()))
            copy.untyped_storage().fill_(255)
        return copy

    def _allocate(self, tensor, place):
        storage = tensor.untyped_storage()
        self._places[id(storage)] = place
        self.held[place] += storage.nbytes()
        self.peak[place] = max(self.peak[place], self.held[place])
        weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        return tensor

    def _free(self, storage, size):
        self.held[self._places.pop(storage)] -= size
        if storage in self._of_side_stream and storage in self._read_by_queued:
            self.faults.append("weights were freed while kernels could still read them")
        self._of_side_stream.discard(storage)
        self._read_by_queued.discard(storage)

    def _finish_copies(self):
        for target, values in self._in_flight:
            if (storage := target()) is not None:
                storage.copy_(values)
        self._in_flight.clear()

    def _finish_kernels(self):
        if self._is_current:
            self._read_by_queued.clear()

    @contextlib.contextmanager
    def _with(self, flag):
        before = getattr(self, flag)
        setattr(self, flag, True)
        try:
            yield
        finally:
            setattr(self, flag, before)


def _on_cpu(value):
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == "cuda" else value
