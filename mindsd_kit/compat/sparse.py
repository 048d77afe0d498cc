"""MindIE-SD's sparse attention."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mindsd_kit import arguments, layers
from mindsd_kit.compat.settings import check_keywords, keep_defaults, key_padding, read_grid, read_mask, read_spans
from mindsd_kit.config import Config
from mindsd_kit.config.options import AdaBsaOptions
from mindsd_kit.errors import ArgumentError, BackendLimitError, brief
from mindsd_kit.kernels.attention.kernels import choose_attention
from mindsd_kit.layers.causal_blocks import causal_block_attention
from mindsd_kit.layers.tensor_layouts import from_bnsd, heads_first
from mindsd_kit.layout import TokenLayout
from mindsd_kit.sparse.methods import ada_bsa

_BLOCK = 128
_PRECISIONS = {"bf16": "full", "mix": "8bit", "fp8": "8bit"}


def sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    head_num: int = 1,
    input_layout: str = "BNSD",
    inner_precise: int = 0,
    sparse_type: str | None = None,
    txt_len: int = 0,
    block_size: int = 128,
    latent_shape_q: Sequence[int] | None = None,
    latent_shape_k: Sequence[int] | None = None,
    video_spans: Sequence[Mapping[str, Any]] | None = None,
    keep_sink: bool = True,
    keep_recent: bool = True,
    cdf_threshold: float = 1.0,
    sparsity: float = 0.0,
    precision: str = "bf16",
    **kwargs: Any,
) -> torch.Tensor:
    """Attention that is dense (`sparse_type=None`), or sparse by `rf_v2`, `rf_v3` or `ada_bsa`.

    A setting that `sparse_type` has no use for must keep its default.

    Args:
        attn_mask: True where attention is allowed. Sparse types take only key padding, `[B or 1, 1, 1, S]`.
        head_num: the heads of `q`. 1 takes the count from the tensor.
        inner_precise: 0, 1 or 4. The softmax is as precise as the device allows, which satisfies each.
        txt_len: text tokens in front of the video tokens. They stay exact.
        latent_shape_q, latent_shape_k: (frames, height, width) of the video tokens.
        video_spans: several clips, each a `start` and a `latent_shape`, in place of the last three.
        precision: "bf16" is not quantised. "mix" and "fp8" are both our `8bit`, and need `rf_v2` or `rf_v3`.
    """
    arguments.check_choice("input_layout", input_layout, ("BNSD", "BSND"))
    q, k, v = heads_first(q, k, v, input_layout)
    scale, mask = arguments.softmax_scale(scale, q.shape[3]), read_mask(attn_mask, q, k)
    check_keywords(kwargs, list(inspect.signature(sparse_attention).parameters)[:-1] if kwargs else [])
    _check_kernel_settings(q, head_num, inner_precise, block_size)
    arguments.check_choice("precision", precision, list(_PRECISIONS))
    for name, flag in (("is_causal", is_causal), ("keep_sink", keep_sink), ("keep_recent", keep_recent)):
        arguments.check_flag(name, flag)
    sparsity, cdf_threshold = arguments.share("sparsity", sparsity), arguments.share("cdf_threshold", cdf_threshold)
    selection: dict[str, Any] = {"cdf_threshold": cdf_threshold, "keep_sink": keep_sink, "keep_recent": keep_recent}
    txt_len = arguments.integer("txt_len", txt_len, 0)
    grid = read_grid("latent_shape_q", latent_shape_q, txt_len, q)
    key_grid = read_grid("latent_shape_k", latent_shape_k, txt_len, k)

    chosen = f"sparse_type={brief(sparse_type)}"
    if sparse_type is not None:
        arguments.check_choice("sparse_type", sparse_type, ("rf_v2", "rf_v3", "ada_bsa"))
    if sparse_type != "ada_bsa":
        keep_defaults(
            chosen, cdf_threshold=(cdf_threshold, 1.0), keep_sink=(keep_sink, True), keep_recent=(keep_recent, True)
        )
    if sparse_type in (None, "ada_bsa"):
        keep_defaults(chosen, video_spans=(video_spans, None), precision=(precision, "bf16"))

    if sparse_type is None:
        keep_defaults(chosen, sparsity=(sparsity, 0.0))
        out = layers.fused_attention(q, k, v, mask=mask, causal=is_causal, scale=scale)
    elif sparse_type == "ada_bsa" and (is_causal or q.shape[2] != k.shape[2]):
        keep_defaults(f"{chosen}, if causal or of two lengths,", attn_mask=(attn_mask, None), txt_len=(txt_len, 0))
        out = _plain_ada_bsa(q, k, v, AdaBsaOptions(**selection), sparsity, scale, is_causal)
    else:
        keep_defaults(chosen, is_causal=(is_causal, False))
        if q.shape[2] != k.shape[2] or (grid and key_grid and grid != key_grid):
            raise ArgumentError(
                f"{chosen} needs the same tokens as queries and as keys, but q has {q.shape[2]} "
                f"(latent_shape_q={grid}) and k has {k.shape[2]} (latent_shape_k={key_grid}); use sparse_type=None"
            )
        key_mask, grid = key_padding(mask, k), grid or key_grid
        precision = _our_precision(precision, q, k, v)
        shared: dict[str, Any] = {"sparsity": sparsity, "text_len": txt_len, "key_mask": key_mask, "scale": scale}
        if sparse_type == "ada_bsa":
            row = (1, q.shape[2] - txt_len)
            out = layers.sparse_attention(q, k, v, grid=row, method="ada_bsa", options=selection, **shared)
        elif video_spans is not None:
            keep_defaults("a call with video_spans", txt_len=(txt_len, 0), latent_shape_q=(grid, None))
            tokens = TokenLayout(read_spans(video_spans, q.shape[2]), key_mask)
            out = _several_clips(q, k, v, tokens, sparsity, scale, precision)
        elif grid is not None:
            out = layers.sparse_attention(q, k, v, grid=grid, method="rainfusion", precision=precision, **shared)
        else:
            raise ArgumentError(f"{chosen} needs latent_shape_q, the (frames, height, width) of the video tokens")
    return from_bnsd(out, input_layout).contiguous()


def _several_clips(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tokens: TokenLayout,
    sparsity: float,
    scale: float,
    precision: str,
) -> torch.Tensor:
    # Imported late: the engine loads torch's compiler, which takes seconds.
    from mindsd_kit.layers import attention_module as attention
    from mindsd_kit.sparse import engine, schedule

    runner = engine.Engine(Config(method="rainfusion", sparsity=sparsity, min_tokens=0, precision=precision))
    return attention.attend_as_configured(runner, q, k, v, tokens, schedule.Layer("transformer", 0, None), scale)


def _plain_ada_bsa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: AdaBsaOptions,
    sparsity: float,
    scale: float,
    causal: bool,
) -> torch.Tensor:
    if causal and q.shape[2] != k.shape[2]:
        raise ArgumentError(
            f"is_causal=True with ada_bsa needs one length, but q has {q.shape[2]} tokens and k has {k.shape[2]}; "
            "use sparse_type=None"
        )
    if q.numel() == 0 or k.numel() == 0:
        return layers.fused_attention(q, k, v)
    block_mask = ada_bsa.plain_mask(q, k, options, sparsity, _BLOCK, scale, causal)
    if causal:
        return causal_block_attention(q, k, v, block_mask, _BLOCK, scale)
    return layers.block_sparse_attention(q, k, v, block_mask, block_size=(_BLOCK, _BLOCK), scale=scale)


def _check_kernel_settings(q: torch.Tensor, head_num: int, inner_precise: int, block_size: int) -> None:
    if arguments.integer("head_num", head_num, 1) not in (1, q.shape[1]):
        raise ArgumentError(f"head_num={head_num}, but q has {q.shape[1]} heads; check it and input_layout")
    if arguments.integer("inner_precise", inner_precise, 0) not in (0, 1, 4):
        raise ArgumentError(f"inner_precise={inner_precise} must be 0, 1 or 4")
    if arguments.integer("block_size", block_size, 1) != _BLOCK:
        raise ArgumentError(
            f"block_size={block_size} must be {_BLOCK}; layers.block_sparse_attention takes other sizes"
        )


def _our_precision(precision: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str:
    """On a CPU, the reference shows the rounding. An accelerator must have a kernel."""
    ours = _PRECISIONS[precision]
    if ours != "full" and not q.is_cpu and (reason := choose_attention("auto", q, k, v, ours).fallback):
        raise BackendLimitError(f"precision={precision!r} cannot run, because {reason}. Here, pass precision='bf16'")
    return ours
