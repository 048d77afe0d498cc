"""`block_sparse_attention` beside dense SDPA and compiled FlexAttention."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from mindsd_kit.backends.choice import choose_backend
from mindsd_kit.layers import block_sparse_attention
from mindsd_kit.layers.masks.methods import plan_blocks
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.measure import float64
from mindsd_kit.measure.float64 import relative_error
from mindsd_kit.measure.timing import OURS, Case, Entry, Setup, time_interleaved
from mindsd_kit.plan import block_count

HEAD_SIZES, BLOCK = (64, 128), 128
FLOAT32_LIMIT = 1e-5
CPU_TOKENS = 8192
VIDEO_GRIDS = {32_760: (21, 30, 52), 75_600: (21, 45, 80)}  # Wan at 480p and 720p
_CHECKED_ROWS = 64
_SDPA, _FLEX, _PLANNING = "dense SDPA", "FlexAttention", "rainfusion planning"
_CUDA_KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class _Problem:
    """Seeded inputs, with a random fifth of the key blocks kept for each head and query block."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tokens: int, head_size: int) -> None:
        generator = torch.Generator().manual_seed(0)
        heads, blocks = 4 if device.type == "cpu" else 12, block_count(tokens, BLOCK)
        self.qkv = torch.randn(3, 1, heads, tokens, head_size, generator=generator).to(device, dtype)
        self.kept = math.ceil(blocks / 5)
        self.mask = (torch.rand(1, heads, blocks, blocks, generator=generator).argsort(dim=3) < self.kept).to(device)
        self.rows = torch.linspace(0, tokens - 1, _CHECKED_ROWS).long().to(device)
        self.row_mask = self.mask[:, :, self.rows // BLOCK].repeat_interleave(BLOCK, dim=3)[..., :tokens]
        q, k, v = self.qkv
        self.masked, self.dense = (float64.attention(q[:, :, self.rows], k, v, mask) for mask in (self.row_mask, None))

    def ours(self) -> torch.Tensor:
        q, k, v = self.qkv
        return block_sparse_attention(q, k, v, self.mask)

    def plan(self) -> object:
        q, k, _ = self.qkv
        tokens = q.shape[2]
        height = max(side for side in range(1, math.isqrt(tokens) + 1) if tokens % side == 0)
        layout = TokenLayout((Span.of_grid(VIDEO_GRIDS.get(tokens, (1, height, tokens // height))),))
        return plan_blocks("rainfusion", q, k, layout, 0.8, None, 1.0)

    def error(self, out: torch.Tensor, expected: torch.Tensor) -> float:
        return relative_error(out[:, :, self.rows], expected)

    def check(self) -> tuple[Entry, Entry, float]:
        """SDPA's error under the same mask, ours, and the limit for ours."""
        q, k, v = self.qkv
        peer = relative_error(F.scaled_dot_product_attention(q[:, :, self.rows], k, v, self.row_mask), self.masked)
        ours = Entry(OURS, self.error(self.ours(), self.masked), note=f"{choose_backend('auto', q, v).name} back end")
        return Entry("masked SDPA", peer), ours, FLOAT32_LIMIT if q.dtype == torch.float32 else 2 * peer

    def sdpa(self, kernel: SDPBackend | None) -> Callable[[], torch.Tensor]:
        def run() -> torch.Tensor:
            q, k, v = self.qkv
            with contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
                return F.scaled_dot_product_attention(q, k, v)

        return run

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
    on_cpu = setup.device.type == "cpu"
    for tokens in [setup.tokens] if setup.tokens else [CPU_TOKENS] if on_cpu else VIDEO_GRIDS:
        for head_size in HEAD_SIZES if on_cpu else HEAD_SIZES[-1:]:
            yield _speed_case(setup, tokens, head_size)


def _speed_case(setup: Setup, tokens: int, head_size: int) -> Case:
    problem = _Problem(setup.device, setup.dtype, tokens, head_size)
    _, ours, limit = problem.check()
    _, heads, blocks, _ = problem.mask.shape
    title = f"block_sparse_attention: {tokens} tokens, {heads} heads of {head_size}, {setup.dtype}"
    case = Case(f"{title}, {problem.kept} of {blocks} blocks kept", passed=ours.within(limit))
    runs: dict[str, Callable[[], object]] = {}

    def enter(name: str, prepare: Callable[[], Callable[[], torch.Tensor]], expected: torch.Tensor) -> None:
        case.entries.append(entry := Entry(name, is_baseline=name != _FLEX))
        try:
            run = prepare()
            entry.error = problem.error(run(), expected)
        except Exception as error:  # A peer may need a compiler, or another GPU.
            entry.note = f"did not run: {type(error).__name__}"
        else:
            if entry.within(10 * limit):
                runs[name] = run

    for kernel in _CUDA_KERNELS if setup.device.type == "cuda" else [None]:
        name = _SDPA if kernel is None else f"{_SDPA} ({kernel.name.lower()})"
        enter(name, functools.partial(problem.sdpa, kernel), problem.dense)
    enter(_FLEX, problem.flex, problem.masked)
    case.entries += [ours, planning := Entry(_PLANNING, note="on top, in a sparse_attention call")]
    if case.passed:
        problem.plan()
        time_interleaved(case, {**runs, OURS: problem.ours, _PLANNING: problem.plan}, setup)
        planning.speed_up = None
    return case


def precision(setup: Setup) -> Iterator[Case]:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for head_size in HEAD_SIZES:
            peer, ours, limit = _Problem(setup.device, dtype, setup.tokens or CPU_TOKENS, head_size).check()
            yield Case(f"precision: head size {head_size}, {dtype}", [peer, ours], passed=ours.within(limit))
