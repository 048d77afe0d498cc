"""Brings weights to the device for a component's turn, or for one block's call. diffusers does the copying."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from mindsd_kit import subclass
from mindsd_kit.loading.memory import disk, upstream
from mindsd_kit.loading.memory.weights import tensors_of
from mindsd_kit.upstream import write_count

_MARK = "_mindsd_stream"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def to_host(tensors: Sequence[torch.Tensor]) -> None:
    if away := [x for x in tensors if not x.is_cpu]:
        upstream.weight_group(away, away[0].device).offload_()


class Visit:
    """A model's weights on the device, but for its streamed blocks. They keep their host memory, to return to."""

    def __init__(self, model: torch.nn.Module, streamed: Sequence[torch.nn.Module], device: torch.device) -> None:
        self._model, self._streamed = model, streamed
        tensors = [] if device.type == "cpu" else [x for x in tensors_of(model, streamed) if x.is_cpu]
        self._homes = [(x, x.data) for x in tensors if upstream.inner_tensors(x) is None]
        try:
            if tensors:
                upstream.weight_group(tensors, device).onload_()
            self._states = _states([x for x, _ in self._homes])
        except BaseException:
            for x, home in self._homes:
                x.data = home
            raise

    def end(self) -> None:
        """Only weights that were added or changed on the device are copied back."""
        for (x, home), before, now in zip(self._homes, self._states, _states([x for x, _ in self._homes]), strict=True):
            if before == now:
                x.data = home
        to_host(tensors_of(self._model, self._streamed))


def _states(tensors: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    """With a sum of the values, since peft fuses a LoRA through `.data`, which leaves no other trace."""
    floats = [x for x in tensors if x.dtype in _FLOATS and not x.is_cpu]
    sums = torch.stack([x.data.sum(dtype=torch.float32) for x in floats]).tolist() if floats else []
    by_tensor = dict(zip(map(id, floats), sums, strict=True))
    return [(x.data_ptr(), write_count(x), by_tensor.get(id(x))) for x in tensors]


class BlockStream:
    """Copies each streamed block to the device while the one before it runs.

    Between passes, the blocks are plain modules on the host, so LoRAs may be loaded, fused and removed.
    """

    def __init__(
        self, blocks: Sequence[torch.nn.Module], streamed: Sequence[torch.nn.Module], device: torch.device
    ) -> None:
        self._blocks, self._device, self._first = blocks, device, streamed[0]
        self._next = dict(zip(streamed, [*streamed[1:], None], strict=True))
        self._groups: dict[torch.nn.Module, Any] = {}  # of the blocks that are on the device, or on their way
        self._stream: Any = None
        if device.type != "cpu":
            with self._on_device():
                self._stream = torch.get_device_module(device).Stream()
        for block in blocks:  # All of them, so that they still share a class, and so compiled code.
            subclass.apply(block, _streaming)
        for block in streamed:
            vars(block)[_MARK] = self

    def remove(self) -> None:
        self.drop()
        for block in self._blocks:
            vars(block).pop(_MARK, None)
            subclass.undo(block, _streaming)

    def begin_pass(self) -> None:
        self.drop()
        self._fetch(self._first)

    @torch.compiler.disable
    def before(self, block: torch.nn.Module) -> None:
        self.drop(keep=block)  # A cache may have skipped the block that was expected.
        self._fetch(block)
        if self._stream is not None:
            self._stream.synchronize()

    @torch.compiler.disable
    def after(self, block: torch.nn.Module, has_run: bool) -> None:
        """The block's kernels are queued, so the device is busy while the host reads and pins the next one."""
        following = self._next[block] if has_run else None
        if following is not None:
            self._fetch(following)
        self.drop(keep=following)
        if self._stream is None:
            disk.release(tensors_of(block))

    def drop(self, keep: torch.nn.Module | None = None) -> None:
        for block in [block for block in self._groups if block is not keep]:
            with self._on_device():
                self._groups.pop(block).offload_()

    def _fetch(self, block: torch.nn.Module) -> None:
        if self._stream is None or block in self._groups:
            return
        with self._on_device():
            tensors = [x for x in tensors_of(block) if x.is_cpu]
            self._groups[block] = upstream.weight_group(tensors, self._device, self._stream)
            self._groups[block].onload_()

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """diffusers waits for the current device, which need not be the one that was asked for."""
        return torch.get_device_module(self._device).device(self._device)


def _streaming(base: Any) -> dict[str, Any]:
    """Unlike a hook on `forward`, `__call__` is outside what `block.compile()` traces."""
    inherited = base.__call__

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (stream := self.__dict__.get(_MARK)) is None:
            return inherited(self, *args, **kwargs)
        has_run = False
        try:
            stream.before(self)
            output = inherited(self, *args, **kwargs)
            has_run = True
        finally:
            stream.after(self, has_run)
        return output

    return {"__call__": __call__}
