"""Moments in native code."""

import torch

from mindsd_kit.kernels import native
from mindsd_kit.kernels.parts import in_parts
from mindsd_kit.kernels.planning.moments.reference import Moments
from mindsd_kit.kernels.records import check_native_part
from mindsd_kit.plan import block_count


def moments(
    x: torch.Tensor, order: torch.Tensor, lengths: torch.Tensor | None, group: int, metric: torch.Tensor | None
) -> Moments:
    def of_sample(
        x: torch.Tensor, order: torch.Tensor, length: torch.Tensor | None, metric: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        check_native_part(x, order, metric, group)
        groups = (*x.shape[:2], block_count(x.shape[2], group))
        means, distances = (x.new_empty(*groups, last, dtype=torch.float32) for last in (x.shape[3], group))
        sizes = (*x.shape[1:], x.shape[2] if length is None else int(length), group, native.DTYPES.index(x.dtype))
        inputs = {"x": native.view(x), "metric": native.view(metric), "order": native.view(order)}
        native.run(native.MomentsCall(*sizes, **inputs, means=means.data_ptr(), distances=distances.data_ptr()))
        return means, distances

    means, distances = in_parts(of_sample, (x, order.long(), lengths, metric), x.shape[1])
    return Moments.of(means, distances, lengths, x.shape[2])
