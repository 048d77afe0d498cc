"""The Ascend back end, on torch_npu's operators. docs/backends.md lists their limits."""

from mindsd_kit.backends.npu.sparse import KERNEL, attend, fine_blocks, refusal

# Estimates, not measurements, as for Triton.
MIN_TOKENS = 8192
MIN_ADAPTIVE_TOKENS = 16_384
MIN_CONTENT_TOKENS = 30_000

__all__ = ["KERNEL", "MIN_ADAPTIVE_TOKENS", "MIN_CONTENT_TOKENS", "MIN_TOKENS", "attend", "fine_blocks", "refusal"]
