"""Compression of a paged cache on `npu_nsa_compress_infer`."""

from collections.abc import Callable

import torch

from mindsd_kit.kernels.ascend import vendor
from mindsd_kit.kernels.dispatch import Kernel
from mindsd_kit.kernels.first_use import Comparison, SeededTensors

_NAME = "npu_nsa_compress_infer"


def _refusal(
    pages: torch.Tensor,
    weight: torch.Tensor,
    slots: object,
    table: object,
    cache: torch.Tensor,
    stride: int,
    *_: object,
) -> str | None:
    if reason := vendor.why_unusable(_NAME, pages, vendor.HALF_TYPES):
        return reason
    window, (page, heads, size) = len(weight), pages.shape[1:]
    if page not in (64, 128) or window % 16 or stride % 16 or not stride <= window <= 64:
        return f"{_NAME} takes pages of 64 or 128, and a stride ≤ window ≤ 64 in multiples of 16"
    if size % 16 or size > 256 or heads > 64 or (heads > 50 and heads % 2):
        return f"{_NAME} takes up to 64 heads (an even number above 50), whose size is a multiple of 16 up to 256"
    if not cache.is_contiguous():
        return f"{_NAME} writes only to a contiguous cache"
    return None


def _compress(
    pages: torch.Tensor,
    weight: torch.Tensor,
    slots: torch.Tensor,
    block_table: torch.Tensor,
    cache: torch.Tensor,
    stride: int,
    lengths: list[int],
) -> None:
    slots, block_table = (x.to(pages.device, torch.int32).contiguous() for x in (slots, block_table))
    vendor.operator(_NAME)(
        *(pages.contiguous(), weight.contiguous(), slots, len(weight), stride, pages.shape[1]),
        block_table=block_table,
        actual_seq_len=lengths,
        cache=cache,
    )


def _case(run: Callable[..., None], draw: SeededTensors, head_size: int) -> list[Comparison]:
    pages, weight, cache = draw.normal(4, 64, 2, head_size), draw.normal(32, 2), draw.normal(3, 2, head_size)
    slots, table = torch.tensor([2, 0], device="cpu"), torch.tensor([[3, 1], [0, 2]], device="cpu")
    lengths = [80, 32]
    sent_pages, sent_weight, sent_cache = draw.send(pages, weight, cache.clone())
    run(sent_pages, sent_weight, slots, table, sent_cache, 16, lengths)
    expected = cache.float()
    for slot, own_pages, length in zip(slots, table, lengths, strict=True):
        expected[slot] = (pages[own_pages].flatten(0, 1)[length - 32 : length].float() * weight[..., None]).sum(dim=0)
    return [(sent_cache, expected)]


KERNEL = Kernel(_NAME, "npu", _compress, _refusal, _case)
