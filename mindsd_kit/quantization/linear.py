"""The linear layer with 8-bit weights."""

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import is_autocasting
from mindsd_kit.quantization import ascend, products, upstream
from mindsd_kit.quantization.rounding import Rounded


class Linear8bit(torch.nn.Linear):
    """It holds only plain tensors, so offload, sharding and torch.compile treat it like any other layer.

    `weight` has the codes and `weight_scale` the bits of their float32 scales. Both are integers, which
    `model.to(dtype)` leaves alone.
    """

    weight_scale: torch.Tensor
    code_type: torch.dtype
    rotation: int
    multiplies_in_8_bits: bool  # or else the weight is only stored so, and widened for each call
    compute_dtype: torch.dtype  # peft gives it to the layer's LoRAs

    @classmethod
    def convert(cls, layer: torch.nn.Linear, weight: Rounded, multiplies_in_8_bits: bool = True) -> None:
        """In place, so that the layer keeps its hooks and whatever wraps it."""
        vars(layer).update(code_type=weight.code_type, rotation=weight.rotation, compute_dtype=layer.weight.dtype)
        vars(layer)["multiplies_in_8_bits"] = multiplies_in_8_bits
        layer.weight = torch.nn.Parameter(weight.codes, requires_grad=False)
        layer.register_buffer("weight_scale", weight.scale.view(torch.int32))
        layer.__class__ = cls
        upstream.rebind_forward(layer, torch.nn.Linear.forward)

    @property
    def rounded(self) -> Rounded:
        return Rounded(self.weight, self.weight_scale.view(torch.float32), self.code_type, self.rotation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if is_autocasting(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        needs_gradient = x.requires_grad and torch.is_grad_enabled()  # Rounding x would lose it.
        if self.multiplies_in_8_bits and not needs_gradient and products.takes(x, self.rounded):
            return (ascend if x.device.type == "npu" else products).linear(x, self.rounded, self.bias)
        return F.linear(x, self.rounded.widened(x.dtype), self.bias)

    def dequantize(self) -> torch.Tensor:
        return self.rounded.widened(self.compute_dtype)

    @property
    def W_q(self) -> torch.Tensor:
        """peft's DoRA asks a layer with this attribute to `dequantize`, and would else take the codes for weights."""
        return self.weight

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, code_type={self.code_type}"
