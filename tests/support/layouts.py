"""BNSD tensors in each layout, written with einops so that it shares nothing with the package."""

from einops import rearrange

_PATTERNS = {"BNSD": "b n s d", "BSND": "b s n d", "BSH": "b s (n d)", "SBH": "s b (n d)", "TND": "(b s) n d"}


def in_layout(x, layout):
    return rearrange(x, f"b n s d -> {_PATTERNS[layout]}").contiguous()
