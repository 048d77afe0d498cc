"""`block_sparse_attention` beside dense SDPA and compiled FlexAttention."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from mindsd_kit.backends.choice import choose_backend
from mindsd_kit.layers import block_sparse_attention
from mindsd_kit.measure.timing import OURS, Case, Entry, Setup, relative_error, time_interleaved
from mindsd_kit.plan import block_count

HEADS, HEAD_SIZES, BLOCK = 4, (64, 128), 128
FLOAT32_LIMIT = 1e-5
_SDPA, _FLEX = "dense SDPA", "FlexAttention"


class _Problem:
    """Seeded inputs, with a random fifth of the key blocks kept for each head and query block."""

    def __init__(self, setup: Setup, head_size: int, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)
        self.qkv = torch.randn(3, 1, HEADS, setup.tokens, head_size, generator=generator).to(setup.device, dtype)
        blocks = block_count(setup.tokens, BLOCK)
        ranks = torch.rand(1, HEADS, blocks, blocks, generator=generator).argsort(dim=3)
        self.kept, self.mask = math.ceil(blocks / 5), (ranks < math.ceil(blocks / 5)).to(setup.device)
        # One row of every query block is checked, at a changing offset.
        self.rows = (torch.arange(blocks) * BLOCK + torch.arange(blocks) * 37 % BLOCK).clamp(max=setup.tokens - 1)
        self.row_mask = self.mask.repeat_interleave(BLOCK, dim=3)[..., : setup.tokens]

    def ours(self) -> torch.Tensor:
        q, k, v = self.qkv
        return block_sparse_attention(q, k, v, self.mask)

    def error(self, rows: torch.Tensor, masked: bool = True) -> float:
        """Of the checked rows, against float64."""
        q, k, v = self.qkv.cpu().double()
        logits = q[:, :, self.rows] @ k.mT / math.sqrt(q.shape[3])
        if masked:
            logits = logits.masked_fill(~self.row_mask.cpu(), -math.inf)
        return relative_error(rows, logits.softmax(dim=3) @ v)

    def check(self) -> tuple[Entry, Entry, float]:
        """SDPA's error under the same mask, ours, and the limit for ours."""
        q, k, v = self.qkv
        peer = self.error(F.scaled_dot_product_attention(q[:, :, self.rows], k, v, self.row_mask))
        ours = Entry(
            OURS, self.error(self.ours()[:, :, self.rows]), note=f"{choose_backend('auto', q, v).name} back end"
        )
        return Entry("masked SDPA", peer), ours, FLOAT32_LIMIT if q.dtype == torch.float32 else 2 * peer

    def flex(self) -> Callable[[], torch.Tensor]:
        q, k, v = self.qkv
        counts = self.mask.sum(dim=3).int()
        indices = self.mask.int().argsort(dim=3, descending=True, stable=True).int()
        # Declared as full blocks, its fastest form: no mask function runs inside them.
        lengths = (q.shape[2], k.shape[2])
        mask = BlockMask.from_kv_blocks(0 * counts, 0 * indices, counts, indices, BLOCK, seq_lengths=lengths)
        compiled = torch.compile(flex_attention, dynamic=False)
        return lambda: compiled(q, k, v, block_mask=mask)


def speed(setup: Setup) -> Iterator[Case]:
    for head_size in HEAD_SIZES:
        yield _speed_case(setup, head_size)


def _speed_case(setup: Setup, head_size: int) -> Case:
    problem = _Problem(setup, head_size, setup.dtype)
    q, k, v = problem.qkv
    _, ours, limit = problem.check()
    runs = {_SDPA: lambda: F.scaled_dot_product_attention(q, k, v)}
    dense, flex = Entry(_SDPA, problem.error(runs[_SDPA]()[:, :, problem.rows], masked=False)), Entry(_FLEX)
    try:
        run_flex = problem.flex()
        flex.error = problem.error(run_flex()[:, :, problem.rows])
    except Exception as error:  # It needs a compiler, and fails in many ways without one.
        flex.note = f"did not run: {type(error).__name__}"
    else:
        if flex.within(10 * limit):
            runs[_FLEX] = run_flex

    title = (
        f"block_sparse_attention: {setup.tokens} tokens, {HEADS} heads of {head_size}, {setup.dtype}, "
        f"{problem.kept} of {problem.mask.shape[3]} blocks kept"
    )
    case = Case(title, [dense, flex, ours], passed=ours.within(limit))
    if case.passed:
        time_interleaved(case, {**runs, OURS: problem.ours}, setup)
    return case


def precision(setup: Setup) -> Iterator[Case]:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for head_size in HEAD_SIZES:
            peer, ours, limit = _Problem(setup, head_size, dtype).check()
            yield Case(f"precision: head size {head_size}, {dtype}", [peer, ours], passed=ours.within(limit))
