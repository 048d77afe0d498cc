"""The check on Ascend, through `npu_fusion_attention`."""

import torch

from mindsd_kit.derived import derived
from mindsd_kit.kernels.ascend import dense
from mindsd_kit.kernels.ascend.biases import hiding_bias, split_scale
from mindsd_kit.kernels.ascend.packing import clear_padding, packed, padding_flags
from mindsd_kit.kernels.ordering import as_rows, is_token_major, reorder, row_numbers
from mindsd_kit.plan import BlockPlan

limit = dense.limit


def check(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    tokens: torch.Tensor,
    weights: torch.Tensor,
    plan: BlockPlan,
    scale: float,
) -> torch.Tensor:
    queries, bias = reorder(q, tokens), None
    if plan.key_lengths is not None:
        k, v = clear_padding(packed([k, v], plan.key_order, k.shape[2]), k.shape[2], plan.key_lengths)
        bias = _padding_bias(plan.key_lengths, q.shape[1], k.shape[2], q.dtype)
        scale, factor = split_scale(scale)
        queries = queries if factor == 1 else queries * factor
    exact = dense.call(queries, k, v, scale, bias)

    counted, rows = weights > 0, row_numbers(out, tokens).flatten()
    sparse = as_rows(out).index_select(0, rows).view(exact.shape)
    exact = torch.where(counted[..., None], exact, sparse)
    norms = torch.linalg.vector_norm(torch.stack([sparse - exact, exact]), dim=4, dtype=torch.float32).square_()
    shares = torch.stack([(weights - 1).clamp_(min=0), weights])
    error, norm = norms.mul_(shares).masked_fill_(~counted, 0).sum(dim=3)
    stored = out.transpose(1, 2) if is_token_major(out) else out
    stored.view(-1, out.shape[3]).index_copy_(0, rows.long(), exact.flatten(0, 2))
    return error.div(norm.clamp(min=1e-37)).sqrt_()


@derived
def _padding_bias(lengths: torch.Tensor, heads: int, tokens: int, dtype: torch.dtype) -> torch.Tensor:
    return (padding_flags(lengths, tokens).mT.expand(-1, heads, -1, -1) * hiding_bias(dtype)).to(dtype)
