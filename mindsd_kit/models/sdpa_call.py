"""One intercepted attention call."""

import math
from typing import NamedTuple

import torch


def most_tokens(inputs: list[torch.Tensor]) -> float:
    """An upper bound on the sequence that a module makes of its `[B, S, C]` inputs."""
    return sum(x.shape[1] for x in inputs if x.ndim == 3) or math.inf


class SdpaCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def is_self_attention(self) -> bool:
        """An adapter may make a second call from the same module, on keys of its own."""
        return self.query.ndim == 4 and self.query.shape[2] == self.key.shape[2]

    def autocast(self) -> "SdpaCall":
        """The call as autocast would pass it on."""
        device = self.query.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self
        dtype, mask = torch.get_autocast_dtype(device), self.attn_mask
        q, k, v = (x.to(dtype) for x in self[:3])
        if mask is not None and mask.is_floating_point():
            mask = mask.to(dtype)
        return SdpaCall(q, k, v, mask, *self[4:])
