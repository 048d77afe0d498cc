"""Plain float64 references, computed on the CPU. They share no code with the operators."""

import torch

from mindsd_kit.plan import BlockPlan


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    return float((result.cpu().double() - reference).norm() / reference.norm())


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    allowed: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """BNSD attention at the default scale, a head at a time. A query with no allowed key gives zeros."""
    pairs, heads = (*q.shape[:3], k.shape[2]), []
    for head in range(q.shape[1]):
        keys, values = (x[:, head * k.shape[1] // q.shape[1]].cpu().double() for x in (k, v))
        logits = q[:, head].cpu().double() @ keys.mT / q.shape[3] ** 0.5
        if bias is not None:
            logits += bias.expand(pairs)[:, head].cpu()
        if allowed is None:
            heads.append(logits.softmax(dim=2) @ values)
        else:
            dropped = ~allowed.expand(pairs)[:, head].cpu()
            heads.append(logits.masked_fill(dropped, -torch.inf).softmax(dim=2).masked_fill(dropped, 0) @ values)
    return torch.stack(heads, dim=1)


def planned_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan) -> torch.Tensor:
    """For a plan with summaries. Each is one more key, seen by the queries that skip its block."""
    group, (q_block, k_block) = q.shape[1] // k.shape[1], plan.block_size
    rows, places = (order.argsort().expand(x.shape[:3]) for order, x in zip(plan.orders(q, k), (q, k), strict=True))
    real = places < plan.lengths(k)[:, None, None]
    starts = torch.arange(0, k.shape[2], plan.summary_size)
    members = (
        (places[:, :, None] // plan.summary_size == starts[:, None] // plan.summary_size) & real[:, :, None]
    ).double()
    counts = members.sum(dim=3)
    k, v = (torch.cat([x.double(), members @ x.double() / counts.clamp(min=1)[..., None]], dim=2) for x in (k, v))
    bias = torch.cat([real.double().log(), counts.log() + (0 if plan.summary_gain is None else plan.summary_gain)], 2)

    kept = plan.block_mask.expand(*q.shape[:2], -1, -1).take_along_dim(rows[..., None] // q_block, dim=2)
    exact = kept.take_along_dim(places.repeat_interleave(group, dim=1)[:, :, None] // k_block, dim=3)
    allowed = torch.cat([exact, ~kept[..., starts // k_block]], dim=3)
    return attention(q, k, v, allowed, bias.repeat_interleave(group, dim=1)[:, :, None])


def rel_pos_attention(qkv: torch.Tensor, heads: int, table_h: torch.Tensor, table_w: torch.Tensor) -> torch.Tensor:
    """From `(B, H, W, 3·C)` to `(B, H, W, C)`, with tables of the right size."""
    batch, height, width, _ = qkv.shape
    q, k, v = qkv.double().view(batch, height * width, 3, heads, -1).permute(2, 0, 3, 1, 4)
    row, column = torch.cartesian_prod(torch.arange(height), torch.arange(width)).T
    offsets = table_h.double()[row[:, None] - row + height - 1] + table_w.double()[column[:, None] - column + width - 1]
    out = attention(q, k, v, bias=torch.einsum("bnqd,qkd->bnqk", q, offsets))
    return out.transpose(1, 2).reshape(batch, height, width, -1)
