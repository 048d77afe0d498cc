"""Normalisation over the last axis."""

from mindsd_kit.kernels.dispatch import REFERENCE, Kernel, Operator
from mindsd_kit.kernels.tokenwise.norm import npu, reference

# (x, weight or None, eps)
RMS_NORM = Operator(Kernel("RMS norm in plain torch", REFERENCE, reference.rms_norm), [npu.RMS_NORM])
# (x, gain, shift, eps), where both broadcast to x
LAYER_NORM = Operator(Kernel("layer norm in plain torch", REFERENCE, reference.layer_norm), [npu.LAYER_NORM])
