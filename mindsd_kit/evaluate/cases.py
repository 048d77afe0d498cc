"""The precision cases that `mindsd verify` and the tests share. Shapes are ragged, batched and grouped."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from einops import rearrange

from mindsd_kit import layers
from mindsd_kit.evaluate import float64
from mindsd_kit.kernels.first_use import SeededTensors
from mindsd_kit.layers.rel_pos import rel_pos_attention

_PATTERNS = {"BNSD": "b n s d", "BSND": "b s n d", "BSH": "b s (n d)", "SBH": "s b (n d)", "TND": "(b s) n d"}


class CaseResult(NamedTuple):
    result: torch.Tensor
    expected: torch.Tensor  # float64
    # For an attention case: BNSD q, k, v and the allowed pairs, to compare with the vendor's dense operator.
    dense_inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor] | None = None
    limit: float | None = None  # on the relative error, where the dtype's does not apply


class PrecisionCase(NamedTuple):
    operator: str
    layout: str
    run: Callable[[SeededTensors, str, str], CaseResult]  # (sampler, layout, back end)
    backends: Sequence[str] = ("auto",)  # those with a kernel of their own for it


def in_layout(x: torch.Tensor, layout: str) -> torch.Tensor:
    return rearrange(x, f"b n s d -> {_PATTERNS[layout]}").contiguous()


def _qkv(draw: SeededTensors, q_len: int = 200, k_len: int = 333, size: int = 64) -> list[torch.Tensor]:
    return [draw.normal(2, heads, length, size) for heads, length in ((4, q_len), (2, k_len), (2, k_len))]


def _outcome(result: torch.Tensor, qkv: list[torch.Tensor], allowed: torch.Tensor, layout: str) -> CaseResult:
    q, k, v = qkv
    return CaseResult(result, in_layout(float64.attention(q, k, v, allowed), layout), (q, k, v, allowed))


def _pairs(block_mask: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return block_mask[:, :, rows // 128][..., columns // 128]


def _block_sparse(draw: SeededTensors, layout: str, backend: str, size: int = 128) -> CaseResult:
    qkv, mask = _qkv(draw, size=size), draw.flags(2, 4, 2, 3)
    inputs = draw.send(*(in_layout(x, layout) for x in qkv), mask)
    result = layers.block_sparse_attention(*inputs, layout=layout, backend=backend)
    return _outcome(result, qkv, _pairs(mask, torch.arange(200), torch.arange(333)), layout)


def _sparse(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    qkv, grid = _qkv(draw, 527, 527), (5, 9, 11)
    q, k, v = draw.send(*qkv)
    mask, order, _ = (x.cpu() for x in layers.masks.generate("rainfusion", q, k, grid=grid, sparsity=0.7, text_len=32))
    result = layers.sparse_attention(
        q, k, v, grid=grid, sparsity=0.7, method="rainfusion", text_len=32, backend=backend
    )
    return _outcome(result, qkv, _pairs(mask, order.argsort(), order.argsort()), layout)


def _rain_fusion(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    qkv, mask = _qkv(draw), draw.flags(2, 4, 2, 3)
    q, k, v, *lists = draw.send(*(in_layout(x, layout) for x in qkv), *layers.masks.to_indices(mask))
    result, _ = layers.rain_fusion_attention(
        q, k, v, lists[0], lists[1], [128, 128], None, [200] * 2, [333] * 2, None, layout, layout, 2, scale=0.125
    )
    return _outcome(result, qkv, _pairs(mask, torch.arange(200), torch.arange(333)), layout)


def _fused(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    qkv, packed = _qkv(draw, 75, 90), layout == "TND"
    allowed = torch.ones(1, 1, 75, 90, dtype=torch.bool).tril() if packed else draw.flags(2, 1, 75, 90)
    q, k, v, mask = draw.send(*(in_layout(x, layout) for x in qkv), allowed)
    extras: dict = {"causal": True, "q_lens": [75] * 2, "kv_lens": [90] * 2} if packed else {"mask": mask}
    result = layers.fused_attention(q, k, v, layout=layout, num_heads=4, backend=backend, **extras)
    return _outcome(result, qkv, allowed, layout)


def _fused_with_padding(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    qkv, allowed = _qkv(draw, 513, 520, 32), draw.flags(2, 1, 1, 520)
    *inputs, mask = draw.send(*qkv, allowed)
    return _outcome(
        layers.fused_attention(*inputs, mask=mask, backend=backend), qkv, allowed.expand(-1, -1, 513, -1), layout
    )


def _fused_with_bias(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    (q, k, v), bias = _qkv(draw, 75, 90), draw.normal(1, 4, 75, 90)
    *inputs, sent_bias = draw.send(q, k, v, bias)
    return CaseResult(
        layers.fused_attention(*inputs, bias=sent_bias, backend=backend), float64.attention(q, k, v, bias=bias)
    )


def _attention_score(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    (q, k, v), mask = _qkv(draw, 75, 90), draw.flags(2, 1, 75, 90).to(draw.dtype) * -10000
    sent = draw.send(q, k, v, mask)
    result = layers.fused_attention_score(sent[0], sent[1], sent[2], sent[3], 0.125, 1.0)
    return CaseResult(result, in_layout(float64.attention(q, k, v, bias=mask), "BSH").flatten(0, 1))


def _rel_pos(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    qkv, table_h, table_w = draw.normal(2, 9, 14, 3 * 2 * 64), draw.normal(17, 64) / 8, draw.normal(27, 64) / 8
    sent = draw.send(qkv, table_h, table_w)
    return CaseResult(
        rel_pos_attention(sent[0], 2, (sent[1], sent[2])), float64.rel_pos_attention(qkv, 2, table_h, table_w)
    )


def _roll(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    x = draw.normal(2, 27, 29, 96)
    return CaseResult(layers.roll(x.to(draw.device), (-3, 31), (1, 2)), x.double().roll((-3, 31), (1, 2)))


def _nsa_compress(draw: SeededTensors, layout: str, backend: str) -> CaseResult:
    pages, weight, cache = draw.normal(6, 64, 3, 48), draw.normal(32, 3), draw.normal(4, 3, 48)
    slots, table, lengths = torch.tensor([3, 1, 0]), draw.order(6).view(3, 2), [80, 43, 128]
    expected = cache.to(torch.float64, copy=True)
    for i in (0, 2):
        window = pages[table[i]].flatten(0, 1)[lengths[i] - 32 : lengths[i]]
        expected[slots[i]] = torch.einsum("lnd,ln->nd", window.double(), weight.double())
    pages, weight, slots, table, cache = draw.send(pages, weight, slots.int(), table.int(), cache)
    layers.nsa_compress_infer(pages, weight, slots, 32, 16, 64, block_table=table, actual_seq_len=lengths, cache=cache)
    return CaseResult(cache, expected)


ALL_BACKENDS, _MASKED = ("reference", "cpu", "triton", "npu"), ("reference", "npu")
CASES = (
    *(PrecisionCase("block_sparse_attention", layout, _block_sparse, ALL_BACKENDS) for layout in ("BNSD", "BSND")),
    *(
        PrecisionCase(
            f"block_sparse_attention, head size {size}",
            "BNSD",
            functools.partial(_block_sparse, size=size),
            ALL_BACKENDS,
        )
        for size in (32, 72, 96, 256)
    ),
    PrecisionCase("sparse_attention", "BNSD", _sparse, ALL_BACKENDS),
    *(PrecisionCase("fused_attention", layout, _fused, _MASKED) for layout in _PATTERNS),
    PrecisionCase("fused_attention with bias", "BNSD", _fused_with_bias, _MASKED),
    PrecisionCase("fused_attention with padding", "BNSD", _fused_with_padding, ALL_BACKENDS),
    *(PrecisionCase("rain_fusion_attention", layout, _rain_fusion) for layout in ("TND", "BNSD")),
    PrecisionCase("fused_attention_score", "BNSD", _attention_score),
    PrecisionCase("RelPosAttention", "BHWC", _rel_pos),
    PrecisionCase("roll", "BHWC", _roll),
    PrecisionCase("nsa_compress_infer", "paged", _nsa_compress),
)
