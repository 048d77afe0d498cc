"""Faster `forward` methods for the layers of diffusers' decoders. Each gives the stock result, up to rounding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from mindsd_kit.vae.arithmetic import attend_to_the_past, convolve, convolve_doubled, convolve_still

Tensor = torch.Tensor


def _wan_conv(self: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    """The taps that would see the zeros before the first frame are left out."""
    taps, rows, columns = self.kernel_size
    weight, frames = self.weight, x.shape[2]
    if cache_x is not None and taps > 1:
        x = torch.cat([cache_x, x], dim=2)
    missing = frames + taps - 1 - x.shape[2]
    if frames == 1:
        weight = weight[:, :, missing:]
    elif missing:
        x = F.pad(x, (0, 0, 0, 0, missing, 0))
    return convolve(x, weight, self.bias, (rows // 2, columns // 2))


def _rms_norm(self: Any, x: Tensor) -> Tensor:
    """In three passes over x instead of six, and with no copy of it in float32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if x.is_cpu and x.is_contiguous():  # torch's norm is slow there across the channels.
        length = x.to(wide).square().sum(dim=1, keepdim=True).sqrt_()
    else:
        length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=wide)
    out = torch.mul(x, self.scale / length.clamp_min_(1e-12), out=torch.empty_like(x)).mul_(self.gamma)
    return out.add_(self.bias) if torch.is_tensor(self.bias) else out


def _upsample(x: Tensor, conv: torch.nn.Conv2d) -> Tensor:
    return convolve_doubled(F.pad(x, (1, 1, 1, 1)), conv.weight, conv.bias, (True, True))


def _wan_upsample(self: Any, x: Tensor) -> Tensor:
    return _upsample(x, self[1])


def _image_upsample(self: Any, x: Tensor) -> Tensor:
    return _upsample(x, self.conv)


def _cogvideox_upsample(self: Any, x: Tensor) -> Tensor:
    """Its convolution works frame by frame, so frames are repeated afterwards. Of an odd number, the first is not."""
    batch, _, frames = x.shape[:3]
    x = _upsample(x.transpose(1, 2).flatten(0, 1), self.conv).unflatten(0, (batch, frames))
    if self.compress_time:
        x = x.repeat_interleave(2, dim=1)[:, frames % 2 :]
    return x.transpose(1, 2)


def _cogvideox_conv(self: Any, x: Tensor, conv_cache: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    if x.shape[2] > 1 or conv_cache is not None or self.pad_mode == "replicate":
        return super(type(self), self).forward(x, conv_cache)
    return convolve_still(x, self.conv, "zeros"), x.expand(-1, -1, max(self.time_kernel_size - 1, 1), -1, -1)


def _ltx_conv(self: Any, x: Tensor) -> Tensor:
    if x.shape[2] > 1:
        return super(type(self), self).forward(x)
    return convolve_still(x, self.conv, self.conv.padding_mode)


def _hunyuan_conv(self: Any, x: Tensor) -> Tensor:
    if x.shape[2] > 1:
        return super(type(self), self).forward(x)
    return convolve_still(x, self.conv, "replicate")


def _hunyuan_upsample(self: Any, x: Tensor) -> Tensor:
    conv, doubled = self.conv.conv, [factor == 2 for factor in self.upsample_factor]
    weight, before = conv.weight, 1 if doubled[0] else 2
    if x.shape[2] == 1:
        weight, before, doubled[0] = weight.sum(2, keepdim=True), 0, False
    return convolve_doubled(F.pad(x, (1, 1, 1, 1, before, 0), "replicate"), weight, conv.bias, doubled)


def _hunyuan_middle(self: Any, x: Tensor) -> Tensor:
    x = self.resnets[0](x)
    for attention, resnet in zip(self.attentions, self.resnets[1:], strict=True):
        if attention is not None:
            tokens = attention.group_norm(x).flatten(2).mT
            q, k, v = attention.to_q(tokens), attention.to_k(tokens), attention.to_v(tokens)
            x = x + attention.to_out[0](attend_to_the_past(q, k, v, x.shape[2])).mT.reshape(x.shape)
        x = resnet(x)
    return x


def _hunyuan_15_attention(self: Any, x: Tensor) -> Tensor:
    normed = self.norm(x)
    q, k, v = (layer(normed).flatten(2).mT for layer in (self.to_q, self.to_k, self.to_v))
    return x + self.proj_out(attend_to_the_past(q, k, v, x.shape[2]).mT.reshape(x.shape))


FORWARDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["WanCausalConv3d", "QwenImageCausalConv3d"], _wan_conv),
    **dict.fromkeys(["WanRMS_norm", "QwenImageRMS_norm", "HunyuanVideo15RMS_norm"], _rms_norm),
    **dict.fromkeys(["HunyuanVideoCausalConv3d", "HunyuanVideo15CausalConv3d"], _hunyuan_conv),
    "Upsample2D": _image_upsample,
    "CogVideoXUpsample3D": _cogvideox_upsample,
    "CogVideoXCausalConv3d": _cogvideox_conv,
    "LTXVideoCausalConv3d": _ltx_conv,
    "HunyuanVideoUpsampleCausal3D": _hunyuan_upsample,
    "HunyuanVideoMidBlock3D": _hunyuan_middle,
    "HunyuanVideo15AttnBlock": _hunyuan_15_attention,
}


def forward_of(module: torch.nn.Module) -> Callable[..., Any] | None:
    if isinstance(module, torch.nn.Sequential) and len(module) == 2 and isinstance(module[0], torch.nn.Upsample):
        return _wan_upsample
    return FORWARDS.get(type(module).__name__)
