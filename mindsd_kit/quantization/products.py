"""A linear layer's product with both sides in 8 bits, on torch's own FP8 and integer matrix products."""

import torch
import torch.nn.functional as F

from mindsd_kit.kernels.ordering import without_autocast
from mindsd_kit.quantization import upstream
from mindsd_kit.quantization.rounding import Rounded, rotate, round_rows

OLDEST_GPU = {torch.float8_e4m3fn: (8, 9), torch.int8: (8, 0)}
_CHUNK_ELEMENTS = 2**25  # Temporaries stay near 0.3 GB, and a chunk's product still outlasts its launches.
_ROW_MULTIPLE, _WIDTH_MULTIPLE = 32, 16  # cuBLAS refuses some other sizes.


def runs_on(device: torch.device, code_type: torch.dtype) -> bool:
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= OLDEST_GPU[code_type]
    return device.type in ("cpu", "meta") or (device.type, code_type) == ("npu", torch.int8)


def takes(x: torch.Tensor, weight: Rounded) -> bool:
    is_aligned = x.device.type in ("cpu", "npu") or not any(size % _WIDTH_MULTIPLE for size in weight.codes.shape)
    return is_aligned and x.numel() > 0 and runs_on(x.device, weight.code_type)


def linear(x: torch.Tensor, weight: Rounded, bias: torch.Tensor | None) -> torch.Tensor:
    """Each row of x has a scale of its own, so its result does not depend on the batch, the chunks or the ranks."""
    rows, shape = x.reshape(-1, x.shape[-1]), (*x.shape[:-1], len(weight.codes))
    if torch.compiler.is_compiling():  # The compiler fuses the temporaries away, and a loop would fix the length.
        return _chunk(rows, weight, bias).to(x.dtype).view(shape)
    out = x.new_empty(shape)
    length = max(_CHUNK_ELEMENTS // max(weight.codes.shape) // 256, 1) * 256
    for chunk, target in zip(rows.split(length), out.view(-1, shape[-1]).split(length), strict=True):
        _chunk(chunk, weight, bias, target)
    return out


def _chunk(
    x: torch.Tensor, weight: Rounded, bias: torch.Tensor | None, out: torch.Tensor | None = None
) -> torch.Tensor:
    length = x.shape[0]
    if torch.compiler.is_compiling() or length % _ROW_MULTIPLE:
        x = F.pad(x, (0, 0, 0, -length % _ROW_MULTIPLE))
    codes, scale = round_rows(rotate(x, weight.rotation) if weight.rotation else x.contiguous(), weight.code_type)
    multiply = _multiply_as_floats if x.is_cpu else _multiply
    sums = multiply(codes, weight.codes.view(weight.code_type).T)
    # The sums pass float16's range, so the result takes x's type only after both scales.
    sums = (sums.mul_(scale) if sums.is_floating_point() else sums * scale)[:length]
    if bias is None:
        return torch.mul(sums, weight.scale.T, out=out)
    return torch.addcmul(bias.detach(), sums, weight.scale.T, out=out)


def _multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype == torch.int8:
        return upstream.int_mm(a, b)
    # The product's own scales by row are refused on some GPUs, at some sizes, and for float16 results.
    one = torch.ones((), dtype=torch.float32, device=a.device)
    return upstream.scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)


def _multiply_as_floats(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The same sums. On a CPU without VNNI, torch's integer product is many times slower than this."""
    with without_autocast(a.device):
        return a.float() @ b.float()
