"""Applies a config call by call: the step schedule, the dense-or-sparse choice, and the report."""

from mindsd_kit.runtime.attention import SparseAttention
from mindsd_kit.runtime.report import Report

__all__ = ["Report", "SparseAttention"]
