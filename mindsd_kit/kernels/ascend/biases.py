"""Weighting and hiding keys in `npu_fusion_attention` by a bias, of which many queries can share one row."""

import math

import torch

from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.ascend.dense import KERNEL, MAX_HEADS
from mindsd_kit.plan import block_count

_LOWEST_SCALE = 2**-5  # The bias comes before the scale. Below this one, float16 could not hide a key.


def hiding_bias(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).min, -(2.0**40))


def split_scale(scale: float) -> tuple[float, float]:
    """A scale for the operator, and a factor for the queries or the keys, which does not round them."""
    if scale >= _LOWEST_SCALE:
        return scale, 1
    mantissa = abs(math.frexp(scale)[0]) or 1
    return mantissa, scale / mantissa


def padded_query_blocks(blocks: int) -> int:
    """They must split evenly into runs of no more heads than the operator takes."""
    runs = block_count(blocks, MAX_HEADS)
    return runs * block_count(blocks, runs)


def attend_by_block(
    q: torch.Tensor, pair: torch.Tensor, bias: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and log-sum-exp `[B, N, query blocks, block, D and 1]`. No logit reaches memory.

    `q` is packed, and `pair` holds keys and values. `bias` is `[B, N, padded query blocks, keys]`, before the scale.
    The query blocks become the operator's heads, and share their keys.
    """
    batch, heads, q_blocks, length = bias.shape
    runs = block_count(q_blocks, MAX_HEADS)
    keys, values = pair[:, :, :, None].expand(-1, -1, -1, heads // pair.shape[2] * runs, -1, -1).flatten(1, 3)
    out, peak, total, *_ = vendor.operator(KERNEL)(
        q.view(-1, q_blocks // runs, q.shape[2] // q_blocks, q.shape[3]),
        keys[:, None].contiguous(),
        values[:, None].contiguous(),
        q_blocks // runs,
        "BNSD",
        pse=bias.view(-1, q_blocks // runs, 1, length),
        scale=scale,
    )
    shape = (batch, heads, q_blocks, out.shape[2], -1)
    return out.view(shape), total[..., :1].log().add_(peak[..., :1]).view(shape)
