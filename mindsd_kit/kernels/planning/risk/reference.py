"""Each row's risk in plain torch."""

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import inverse, reorder, without_autocast
from mindsd_kit.kernels.parts import elements_at_once
from mindsd_kit.plan import BlockPlan, block_count

LOWEST_LOG, HIGHEST_LOG = -60.0, 60.0  # of a squared weight. Lower ones would be subnormal, which is slow.
FAR = 4.0  # times a typical row's squared distance from its block's mean
TYPICAL_ROWS = 128


def stretch_length(tokens: int, plan: BlockPlan) -> int:
    """A method without summaries leaves its outlying keys scattered, so it takes more stretches to meet them."""
    if not plan.summary_size and tokens < 16_384:
        return 8 if tokens < 8192 else 16
    return 32 if tokens < 8192 else 64 if tokens < 65_536 else 128


def longest_keys(q: torch.Tensor, k: torch.Tensor, plan: BlockPlan) -> tuple[torch.Tensor, torch.Tensor]:
    """`[B, key heads, stretches, D]`, with 0 for padding; and `[B, N, query blocks, stretches]`: which are skipped."""
    order, stretch = plan.orders(q, k)[1].int().expand(k.shape[:3]), stretch_length(k.shape[2], plan)
    norms = torch.linalg.vector_norm(k, dim=3, dtype=torch.promote_types(k.dtype, torch.float32)).gather(
        2, order.long()
    )
    if plan.key_lengths is not None:
        norms.masked_fill_(torch.arange(k.shape[2], device=k.device) >= plan.key_lengths[:, None, None], -1)
    longest, places = F.pad(norms, (0, -k.shape[2] % stretch), value=-1).unflatten(2, (-1, stretch)).max(dim=3)
    positions, is_padding = places + torch.arange(0, k.shape[2], stretch, device=k.device), longest < 0
    keys = reorder(k, order.gather(2, positions)).masked_fill_(is_padding[..., None], 0)
    blocks = (positions.int() // plan.block_size[1]).long()[:, :, None]
    # Query heads that share their keys go side by side. Ascend gathers half types faster than flags.
    mask = plan.block_mask.expand(*q.shape[:2], -1, -1).half().unflatten(1, (k.shape[1], -1)).flatten(2, 3)
    hidden = mask.gather(3, blocks.expand(-1, -1, mask.shape[2], -1)).masked_fill_(is_padding[:, :, None], 1)
    return keys, (hidden == 0).view(*q.shape[:2], -1, keys.shape[2])


def key_blocks(q: torch.Tensor, k: torch.Tensor, plan: BlockPlan) -> torch.Tensor:
    """`[B, key heads, S]`: each token's, and -1 for padding."""
    places = inverse(plan.orders(q, k)[1]).expand(k.shape[:3])
    return torch.where(places < plan.lengths(k)[:, None, None], places // plan.block_size[1], -1)


def with_distances(
    risks: torch.Tensor, q: torch.Tensor, k: torch.Tensor, lse: torch.Tensor, plan: BlockPlan, scale: float
) -> torch.Tensor:
    """The risks, raised for rows that lie far from their block's mean."""
    assert plan.row_distances is not None
    distances = plan.row_distances[..., : q.shape[2]].nan_to_num(posinf=0)
    typical = distances[..., :: block_count(q.shape[2], TYPICAL_ROWS)].mean(dim=2, keepdim=True)
    far = distances.div_(typical.mul_(FAR).add_(1e-30)).clamp_(max=2).square_()
    far = far.gather(2, inverse(plan.orders(q, k)[0]).long().expand_as(far))
    q = q.float() if q.is_cpu else q  # Elsewhere the bytes cost more than the rounding.
    own = (q.unflatten(1, (k.shape[1], -1)) * k[:, :, None]).sum(dim=4, dtype=torch.float32).flatten(1, 2)
    own = own.mul_(scale).sub_(lse).clamp_(LOWEST_LOG / 2, 0).exp_().mul_(far)
    return far.mul_(FAR**2).add_(1).mul_(risks).addcmul_(own, own)


def risk(
    q: torch.Tensor, k: torch.Tensor, lse: torch.Tensor, plan: BlockPlan, offsets: torch.Tensor, scale: float
) -> torch.Tensor:
    (keys, skipped), blocks, length = longest_keys(q, k, plan), key_blocks(q, k, plan), q.shape[2]
    keys, k, blocks = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (keys.float(), k, blocks))
    places = inverse(plan.orders(q, k)[0]).long().expand(q.shape[:3])
    mask, risks = plan.block_mask.expand(*q.shape[:2], -1, -1).flatten(2), []
    step = max(4 * elements_at_once(q.device) // (q.shape[:2].numel() * (keys.shape[2] + 8 * q.shape[3])), 1)
    for tokens in torch.arange(length, device=q.device).split(step):
        rows, mine = q[:, :, tokens].float() * scale, places[:, :, tokens, None] // plan.block_size[0]
        neighbours = (tokens[:, None] + offsets) % length
        with without_autocast(q.device):
            logits = torch.cat([rows @ keys.mT, (rows[:, :, :, None] * k[:, :, neighbours]).sum(dim=4)], dim=3)
        theirs = blocks[:, :, neighbours]
        is_kept = mask.gather(2, (mine * plan.block_mask.shape[3] + theirs.clamp(min=0)).flatten(2)).view_as(theirs)
        counts = torch.cat([skipped.take_along_dim(mine, dim=2), ~is_kept & (theirs >= 0)], dim=3)
        squares = logits.sub_(lse[:, :, tokens, None]).mul_(2).clamp_(LOWEST_LOG, HIGHEST_LOG).exp_()
        risks.append(torch.where(counts, squares, 0).sum(dim=3))
    return with_distances(torch.cat(risks, dim=2), q, k, lse, plan, scale).masked_fill_(blocks < 0, -1)
