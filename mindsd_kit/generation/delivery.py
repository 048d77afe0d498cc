"""Where a result's frames go as they are made: into memory, or to a writer on a thread of its own."""

import itertools
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

Frames = np.ndarray | Iterator[np.ndarray]  # uint8 [frames, height, width, 3], whole or in chunks
_WAITING_CHUNKS = 2  # If the writer is the slower, the decode waits for it rather than fill the memory.


class _Abandoned(Exception):
    """Tells the writer that the generation failed, so that it leaves no file."""


class Delivery:
    """The writer sees the end of the frames only when the `with` block ends well. Its error is raised there."""

    def __init__(self, write: Callable[[Frames, tuple[int, int]], object] | None) -> None:
        """`write` is also given the height and the width. Without it, the frames are kept."""
        self.shape = (0, 0, 0)  # frames, height, width
        self.kept: list[np.ndarray] = []
        self._write = write
        self._waiting: queue.Queue[np.ndarray | bool] = queue.Queue(_WAITING_CHUNKS)  # ends with whether all went well
        self._thread, self._has_ended = ThreadPoolExecutor(1, "mindsd-writer"), False
        self._written: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def add(self, chunk: np.ndarray) -> None:
        self.shape = (self.shape[0] + len(chunk), chunk.shape[1], chunk.shape[2])
        if self._write is None:
            self.kept.append(chunk)
            return
        self._written = self._written or self._thread.submit(self._run, self._write)
        self._waiting.put(chunk)

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._written is not None:
            self._waiting.put(error_type is None)
            self._thread.shutdown()
            if error_type is None:
                self._written.result()

    def _run(self, write: Callable[[Frames, tuple[int, int]], object]) -> None:
        try:
            chunks = self._chunks()
            first, *second = itertools.islice(chunks, 2)  # A lone chunk may be an image, and goes as it is.
            write(itertools.chain([first], second, chunks) if second else first, first.shape[1:3])
        finally:
            while not self._has_ended:  # A writer that has failed must not block the decode.
                self._has_ended = isinstance(self._waiting.get(), bool)

    def _chunks(self) -> Iterator[np.ndarray]:
        while not isinstance(item := self._waiting.get(), bool):
            yield item
        self._has_ended = True
        if not item:
            raise _Abandoned
