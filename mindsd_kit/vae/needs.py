"""What a decode would take, counted on meta tensors."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mindsd_kit.meta_memory import peak_of


class Needs(TorchFunctionMode):
    """Both numbers are proportional to the area that is decoded at once.

    Attributes:
        peak: the most bytes in use.
        elements: the size of the largest tensor that a 3D convolution reads or writes.
    """

    def __init__(self, chunks: Iterator[torch.Tensor]) -> None:
        super().__init__()
        self.elements = 1
        self.peak = peak_of(lambda: self._run(chunks))

    def _run(self, chunks: Iterator[torch.Tensor]) -> None:
        with self:
            for _ in chunks:
                pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.conv3d:
            self.elements = max(self.elements, args[0].numel(), result.numel())
        return result
