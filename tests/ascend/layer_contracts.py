"""CPU models of the vendor's norm, RoPE and W8A8 operators, as tests/ascend/contracts.py has them for attention."""

import torch

from tests.ascend.contracts import HALF, require

_DTYPES = (*HALF, torch.float32)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    require(x.dtype in _DTYPES and gamma.dtype == x.dtype, "one dtype")
    require(2 <= x.ndim <= 8 and x.numel() and gamma.shape == x.shape[-1:], "two to eight axes, and gamma on the last")
    inverse_root = (x.double().square().mean(dim=-1, keepdim=True) + epsilon) ** -0.5
    return (x.double() * inverse_root * gamma.double()).to(x.dtype), inverse_root.float()


def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    require(x.dtype in _DTYPES and x.dtype == r1.dtype == r2.dtype, "one dtype")
    require(x.ndim == r1.ndim == 4 and r1.shape == r2.shape and x.numel(), "four axes")
    require(r1.abs().max() <= 1 and r2.abs().max() <= 1, "tables within [-1, 1]")
    a, b, c, size = x.shape
    require(size % 2 == 0 and size < 896, "an even head size below 896")
    shared = {(1, 1, c, size): a * b, (1, b, 1, size): a * c, (a, 1, 1, size): b * c}  # BNSD, BSND, SBND
    if rotary_mode == "interleave":
        require(shared.get(r1.shape, 1000) < 1000, "one table for all samples and heads, which number below 1000")
        partner, sign = torch.arange(size) ^ 1, torch.tensor([-1, 1]).repeat(size // 2)
    else:
        require(rotary_mode == "half", "a known mode")
        require(r1.shape in (*shared, (a, 1, c, size), (a, b, 1, size), x.shape), "a listed table layout")
        partner, sign = torch.arange(size).roll(size // 2), torch.tensor([-1, 1]).repeat_interleave(size // 2)
    return (r1.double() * x.double() + r2.double() * sign * x.double()[..., partner]).to(x.dtype)


def npu_fast_gelu(x):
    require(x.dtype in _DTYPES and x.ndim <= 8, "dtype and axes")
    return (x.double() / (1 + (-1.702 * x.double()).exp())).to(x.dtype)


def native_layer_norm(x, normalized_shape, weight, bias, eps):
    """CANN's aclnnLayerNorm. The vendor implements torch's own schema, so this stands in for torch's function."""
    require(x.dtype in _DTYPES and x.ndim <= 8 and list(normalized_shape) == list(x.shape[-1:]), "dtype and axes")
    parameters = [p for p in (weight, bias) if p is not None]
    require({p.dtype for p in parameters} in (set(), {x.dtype}, {torch.float32}), "the input's dtype, or float32")
    require(all(p.shape == x.shape[-1:] for p in parameters), "parameters of the normalised shape")
    variance, mean = torch.var_mean(x.double(), dim=-1, correction=0, keepdim=True)
    out = (x.double() - mean) * (variance + eps) ** -0.5
    out = out * (1 if weight is None else weight.double()) + (0 if bias is None else bias.double())
    return out.to(x.dtype), mean.float(), (variance + eps).rsqrt().float()


def npu_dynamic_quant(x):
    """A row of zeros has no documented codes, so it gets large ones."""
    require(x.dtype in HALF and x.ndim >= 2 and x.numel(), "a half type, and at least two axes")
    scale = x.float().abs().amax(dim=-1, keepdim=True) / 127
    return (x / scale).round().nan_to_num(-128).to(torch.int8), scale.squeeze(-1)


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    require(x1.dtype == x2.dtype == torch.int8 and x1.ndim == x2.ndim == 2, "two int8 matrices")
    require(x1.numel() and x2.numel() and max(x1.shape[1], x2.shape[1]) <= 65535, "last axes from 1 to 65535")
    require(x2.is_contiguous() or x2.T.is_contiguous(), "a contiguous weight, or its transpose")
    require(scale.dtype == torch.float32 and scale.shape == x2.shape[1:], "a float32 scale for each column")
    require(pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == x1.shape[:1], "one for each token")
    require(bias is None or (bias.dtype == torch.float32 and bias.shape == scale.shape), "a float32 bias")
    dtype = {5: torch.float16, 15: torch.bfloat16}.get(output_dtype, output_dtype)  # The schema passes torch's numbers.
    require(dtype in HALF, "a half type for the result, which is else int8")
    out = x1.double() @ x2.double() * scale * pertoken_scale[:, None]
    return (out if bias is None else out + bias).to(dtype)


MODELS = (npu_dynamic_quant, npu_quant_matmul, npu_rms_norm, npu_rotary_mul, npu_fast_gelu)
