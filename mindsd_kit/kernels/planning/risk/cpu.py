"""Each row's risk in native code."""

import torch

from mindsd_kit.errors import ArgumentError
from mindsd_kit.kernels import native
from mindsd_kit.kernels.planning.risk.reference import key_blocks, longest_keys, with_distances
from mindsd_kit.plan import BlockPlan


def risk(
    q: torch.Tensor, k: torch.Tensor, lse: torch.Tensor, plan: BlockPlan, offsets: torch.Tensor, scale: float
) -> torch.Tensor:
    (batch, heads, tokens, size), key_heads = q.shape, k.shape[1]
    # Native code trusts these shapes, so they are spelled out.
    if k.shape != (batch, key_heads, tokens, size) or (k.dtype, k.device) != (q.dtype, q.device):
        raise ArgumentError(
            f"q is {q.dtype} {list(q.shape)} and k {k.dtype} {list(k.shape)}; pass a self-attention call"
        )
    plan.check_fits(q, k)
    keys, skipped = longest_keys(q, k, plan)
    tensors = {
        "q": q,
        "k": k,
        "lse": lse.float().expand(batch, heads, tokens),
        "q_order": plan.orders(q, k)[0].long().expand(batch, heads, tokens),
        "block_mask": plan.block_mask,
        "key_blocks": key_blocks(q, k, plan).long(),
        "keys": keys.float().contiguous(),
        "skipped": skipped,
        "offsets": offsets.long().view(1, 1, -1),
    }
    out = q.new_empty(batch, heads, tokens, dtype=torch.float32)
    sizes = (batch, heads, key_heads, tokens, size, *plan.block_size, keys.shape[2], len(offsets))
    views = {name: native.view(x) for name, x in tensors.items()}
    native.run(native.RiskCall(*sizes, native.DTYPES.index(q.dtype), scale=scale, out=native.view(out), **views))
    return torch.where(out < 0, out, with_distances(out, q, k, lse, plan, scale))
