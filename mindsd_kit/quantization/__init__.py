"""Linear layers with 8-bit weights, and `quantize`, which makes them."""

from mindsd_kit.quantization.api import KINDS, check_device, quantize
from mindsd_kit.quantization.linear import Linear8bit

__all__ = ["KINDS", "Linear8bit", "check_device", "quantize"]
