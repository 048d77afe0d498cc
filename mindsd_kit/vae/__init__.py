"""Decoding latents: `decode: fast`, and any decode in chunks of frames."""

from mindsd_kit.vae.api import (
    decode_in_chunks,
    decoder_of,
    install,
    limit_memory,
    on_every_rank,
    remove,
    require_tiling,
)
from mindsd_kit.vae.chunks import is_known
from mindsd_kit.vae.fast import FastDecoder
from mindsd_kit.vae.rows import DecodeRanks

__all__ = [
    "DecodeRanks",
    "FastDecoder",
    "decode_in_chunks",
    "decoder_of",
    "install",
    "is_known",
    "limit_memory",
    "on_every_rank",
    "remove",
    "require_tiling",
]
