"""Float64 attention with a full mask. It shares no code with the package."""

import math

import torch

# Half types round the output once, to 11 or 8 significant bits.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def attention(q, k, v, allowed=None, scale=None, bias=None):
    """Output and log-sum-exp of BNSD tensors. Rows with no allowed key give zeros and -inf."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, dim=1) for x in (k, v))
    logits = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if bias is not None:
        logits = logits + bias.double()
    if allowed is not None:
        logits = logits.masked_fill(~allowed, -math.inf)
    empty = (logits == -math.inf).all(dim=3, keepdim=True)
    weights = logits.masked_fill(empty, 0).softmax(dim=3).masked_fill(empty, 0)
    return weights @ v, logits.logsumexp(dim=3)


def token_mask(block_mask, block_size, q_len, k_len, query_order=None, key_order=None):
    """A block mask over ordered tokens, as a mask over the original ones."""
    rows = torch.arange(q_len) if query_order is None else query_order.argsort()
    columns = torch.arange(k_len) if key_order is None else key_order.argsort()
    return block_mask[..., rows // block_size[0], :][..., columns // block_size[1]]


def error(result, expected):
    return float((result.detach().double() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-30))


def assert_matches(result, expected, dtype=None):
    assert result.shape == expected.shape
    assert error(result, expected) <= TOLERANCE[dtype or result.dtype]


def random_qkv(batch=1, heads=2, q_len=200, k_len=None, size=16, kv_heads=None, dtype=torch.float32):
    keys = (batch, kv_heads or heads, q_len if k_len is None else k_len, size)
    return tuple(torch.randn(shape).to(dtype) for shape in ((batch, heads, q_len, size), keys, keys))


def random_blocks(q, k, block_size=(128, 128), kept=0.5):
    blocks = (math.ceil(q.shape[2] / block_size[0]), math.ceil(k.shape[2] / block_size[1]))
    return torch.rand(*q.shape[:2], *blocks) < kept


def clustered_qkv(batch=1, heads=2, tokens=2048, size=16, kv_heads=None, spread=0.3):
    """Tokens of a dozen kinds, scattered over the sequence. Each attends mostly to its own kind."""
    kv_heads = kv_heads or heads
    kinds = torch.randint(12, (batch, 1, tokens, 1))
    keys, values = (torch.randn(batch, kv_heads, 12, size).take_along_dim(kinds, dim=2) for _ in range(2))
    queries = keys.repeat_interleave(heads // kv_heads, dim=1)
    return tuple(x + spread * torch.randn_like(x) for x in (queries, keys, values))


def head_errors(result, expected):
    return (result.double() - expected).flatten(2).norm(dim=2) / expected.flatten(2).norm(dim=2)
