"""Linear layers with 8-bit weights, `quantize`, which makes them, and the formats of quantised files."""

from mindsd_kit.quantization.api import (
    KINDS,
    check_device,
    is_quantized,
    quantize,
    quantize_skeleton,
    spare_bytes,
    store_in_8_bits,
)
from mindsd_kit.quantization.linear import Linear8bit

__all__ = [
    "KINDS",
    "Linear8bit",
    "check_device",
    "is_quantized",
    "quantize",
    "quantize_skeleton",
    "spare_bytes",
    "store_in_8_bits",
]
