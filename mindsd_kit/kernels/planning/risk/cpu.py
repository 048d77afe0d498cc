"""Each row's risk in native code."""

import torch

from mindsd_kit.errors import ArgumentError
from mindsd_kit.kernels import native
from mindsd_kit.kernels.planning.risk.reference import Exposure
from mindsd_kit.plan import block_count


def risk(q: torch.Tensor, k: torch.Tensor, exposure: Exposure, scale: float) -> torch.Tensor:
    (batch, heads, tokens, size), key_heads, groups = q.shape, k.shape[1], exposure.means.shape[2]
    # Native code trusts these shapes, so they are spelled out.
    if k.shape != (batch, key_heads, tokens, size) or (k.dtype, k.device) != (q.dtype, q.device):
        raise ArgumentError(
            f"q is {q.dtype} {list(q.shape)} and k {k.dtype} {list(k.shape)}; pass a self-attention call"
        )
    tensors = {
        "q": q,
        "k": k,
        "q_order": exposure.query_order.long().expand(batch, heads, tokens),
        "means": exposure.means.float().expand(batch, key_heads, groups, size).contiguous(),
        "log_mass": exposure.log_mass.float().expand(batch, key_heads, groups),
        "cost": exposure.cost.float().expand(batch, heads, block_count(tokens, exposure.q_block), groups),
        "key_groups": exposure.groups.long().expand(batch, key_heads, tokens),
        "offsets": exposure.offsets.long().view(1, 1, -1),
        "out": q.new_empty(batch, heads, tokens, dtype=torch.float32),
    }
    sizes = (batch, heads, key_heads, tokens, size, exposure.q_block, groups, len(exposure.offsets))
    views = {name: native.view(x) for name, x in tensors.items()}
    native.run(native.RiskCall(*sizes, native.DTYPES.index(q.dtype), scale=scale, **views))
    return tensors["out"]
