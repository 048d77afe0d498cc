"""The Ascend back end, on torch_npu's operators. docs/backends.md lists their limits."""

from mindsd_kit.backends.npu.sparse import KERNEL, attend, refusal

# An estimate, not a measurement, as for Triton.
MIN_TOKENS = 8192

__all__ = ["KERNEL", "MIN_TOKENS", "attend", "refusal"]
