"""Grouping in native code."""

import torch

from mindsd_kit.kernels import native
from mindsd_kit.kernels.parts import in_parts
from mindsd_kit.kernels.records import check_native_part


def group(
    x: torch.Tensor, metric: torch.Tensor, order: torch.Tensor, count: torch.Tensor, most: int, size: int
) -> torch.Tensor:
    def of_sample(x: torch.Tensor, metric: torch.Tensor, order: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        metric = metric.repeat_interleave(x.shape[1] // metric.shape[1], dim=1)
        check_native_part(x, order, metric, size)
        order = order.expand(x.shape[:3]).to(torch.int64, memory_format=torch.contiguous_format, copy=True)
        sizes = (*x.shape[1:], int(count), size, native.DTYPES.index(x.dtype))
        native.run(native.GroupingCall(*sizes, x=native.view(x), metric=native.view(metric), order=order.data_ptr()))
        return order

    return in_parts(of_sample, (x, metric, order, count), metric.shape[1])
