"""Rotary position embeddings."""

from mindsd_kit.kernels.dispatch import REFERENCE, Kernel, Operator
from mindsd_kit.kernels.tokenwise.rope import npu, reference

# (x, cos, sin, interleaved). All have four axes, and the tables are as wide as x and broadcast to it.
ROPE = Operator(
    Kernel("RoPE in plain torch", REFERENCE, reference.rope),
    [npu.ROPE],
    variant=lambda x, cos, sin, interleaved: (x.shape[-1], interleaved),
)
