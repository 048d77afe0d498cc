"""`block_sparse_attention` beside dense SDPA, compiled FlexAttention, and the other peers that are installed."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from mindsd_kit.evaluate import float64
from mindsd_kit.evaluate.bench.memory import memory_note
from mindsd_kit.evaluate.float64 import relative_error
from mindsd_kit.evaluate.timing import OURS, BenchSetup, Case, ContenderTimes, time_interleaved
from mindsd_kit.kernels import native
from mindsd_kit.kernels.attention.kernels import choose_attention
from mindsd_kit.layers import block_sparse_attention, sparse_attention
from mindsd_kit.layout import Grid, Span, TokenLayout
from mindsd_kit.plan import BlockPlan, block_count
from mindsd_kit.sparse.methods.table import plan_blocks

HEAD_SIZES, BLOCK = (64, 128), 128
FLOAT32_LIMIT = 1e-5
CPU_TOKENS = 8192
WAN_480P, WAN_720P, HUNYUAN_720P = 32_760, 75_600, 118_800
_VIDEO_GRIDS = {WAN_480P: (21, 30, 52), WAN_720P: (21, 45, 80), HUNYUAN_720P: (33, 45, 80)}
_CHECKED_ROWS = 64
_SDPA, _FLEX, _PEAK = "dense SDPA", "FlexAttention", "multiply-add peak"
_PEAK_TASKS = 200  # for each thread: some tens of milliseconds
_CUDA_KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class _Peer(NamedTuple):
    name: str
    package: str
    attend: Callable[[Any, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]  # (package, q, k, v, share)
    limit: float = 0.1  # on its error against dense attention


def _sol_attn(package: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, share: float) -> torch.Tensor:
    return package.sol_attn(*(x.transpose(1, 2) for x in (q, k, v)), topk_ratio=share).transpose(1, 2)


_PEERS_DEVICE = "cuda"  # They have kernels for no other.
_PEERS = (
    _Peer("SageAttention (dense, 8 bits)", "sageattention", lambda sage, q, k, v, _: sage.sageattn(q, k, v, "HND")),
    _Peer(
        "comfy-kitchen (dense, 8 bits)", "comfy_kitchen", lambda kitchen, q, k, v, _: kitchen.int8_attention(q, k, v)
    ),
    # It picks as many blocks as we keep, but its own, and random inputs leave none that can be skipped without error.
    _Peer("comfy-kitchen (sol_attn, with its planning)", "comfy_kitchen", _sol_attn, math.inf),
)


def grid_of(tokens: int) -> Grid:
    height = max(side for side in range(1, math.isqrt(tokens) + 1) if tokens % side == 0)
    return _VIDEO_GRIDS.get(tokens, (1, height, tokens // height))


class _Problem:
    """Seeded inputs, with a random share of the key blocks kept for each head and query block."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, tokens: int, head_size: int, share: float = 0.2, heads: int = 4
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        heads, blocks = heads if device.type == "cpu" else 12, block_count(tokens, BLOCK)
        self.qkv = torch.randn(3, 1, heads, tokens, head_size, generator=generator).to(device, dtype)
        self.kept = math.ceil(blocks * share - 1e-9)
        self.mask = (torch.rand(1, heads, blocks, blocks, generator=generator).argsort(dim=3) < self.kept).to(device)
        self.rows = torch.linspace(0, tokens - 1, _CHECKED_ROWS).long().to(device)
        self.row_mask = self.mask[:, :, self.rows // BLOCK].repeat_interleave(BLOCK, dim=3)[..., :tokens]
        q, k, v = self.qkv
        self.masked, self.dense = (float64.attention(q[:, :, self.rows], k, v, mask) for mask in (self.row_mask, None))

    def ours(self) -> torch.Tensor:
        q, k, v = self.qkv
        return block_sparse_attention(q, k, v, self.mask)

    def plan(self, method: str) -> object:
        q, k, v = self.qkv
        return plan_blocks(
            method, q, k, TokenLayout((Span.of_grid(grid_of(q.shape[2])),)), 0.8, None, q.shape[3] ** -0.5, v=v
        )

    def multiply_adds(self) -> int:
        q, k, _ = self.qkv
        return 2 * q.shape[3] * int(BlockPlan(self.mask, (BLOCK, BLOCK)).work(q, k)[0])

    def checked_case(self) -> tuple[Case, ContenderTimes, float]:
        """A case that has passed if our result is right, our entry, and the limit on its error."""
        _, ours, limit = self.check()
        q, blocks = self.qkv[0], self.mask.shape[3]
        title = f"block_sparse_attention: {q.shape[2]} tokens, {q.shape[1]} heads of {q.shape[3]}, {q.dtype}"
        return Case(f"{title}, {self.kept} of {blocks} blocks kept", passed=ours.within(limit)), ours, limit

    def error(self, out: torch.Tensor, expected: torch.Tensor) -> float:
        return relative_error(out[:, :, self.rows], expected)

    def check(self) -> tuple[ContenderTimes, ContenderTimes, float]:
        """SDPA's error under the same mask, ours, and the limit for ours."""
        q, k, v = self.qkv
        peer = relative_error(F.scaled_dot_product_attention(q[:, :, self.rows], k, v, self.row_mask), self.masked)
        backend = choose_attention("auto", q, k, v).kernel.backend
        ours = ContenderTimes(OURS, self.error(self.ours(), self.masked), note=f"{backend} back end")
        return ContenderTimes("masked SDPA", peer), ours, FLOAT32_LIMIT if q.dtype == torch.float32 else 2 * peer

    def sdpa(self, kernel: SDPBackend | None) -> Callable[[], torch.Tensor]:
        def run() -> torch.Tensor:
            q, k, v = self.qkv
            with contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
                return F.scaled_dot_product_attention(q, k, v)

        return run

    def peer(self, peer: _Peer) -> Callable[[], torch.Tensor]:
        q, k, v = self.qkv
        return functools.partial(peer.attend, import_module(peer.package), q, k, v, self.kept / self.mask.shape[3])

    def flex(self) -> Callable[[], torch.Tensor]:
        q, k, v = self.qkv
        counts = self.mask.sum(dim=3).int()
        indices = self.mask.int().argsort(dim=3, descending=True, stable=True).int()
        # Declared as full blocks, its fastest form: no mask function runs inside them.
        lengths = (q.shape[2], k.shape[2])
        mask = BlockMask.from_kv_blocks(0 * counts, 0 * indices, counts, indices, BLOCK, seq_lengths=lengths)
        compiled = torch.compile(flex_attention, dynamic=False)
        return lambda: compiled(q, k, v, block_mask=mask)


def speed(setup: BenchSetup, share: float = 0.2) -> Iterator[Case]:
    on_cpu = setup.device.type == "cpu"
    for tokens in [setup.tokens] if setup.tokens else [CPU_TOKENS] if on_cpu else [WAN_480P, WAN_720P]:
        for head_size in HEAD_SIZES if on_cpu else HEAD_SIZES[-1:]:
            yield _speed_case(setup, _Problem(setup.device, setup.dtype, tokens, head_size, share))


def _speed_case(setup: BenchSetup, problem: _Problem) -> Case:
    case, ours, limit = problem.checked_case()
    runs: dict[str, Callable[[], object]] = {}

    def enter(
        name: str,
        prepare: Callable[[], Callable[[], torch.Tensor]],
        expected: torch.Tensor,
        most_error: float = 10 * limit,
    ) -> None:
        case.entries.append(entry := ContenderTimes(name, is_baseline=name.startswith(_SDPA)))
        try:
            run = prepare()
            entry.error = problem.error(run(), expected)
        except Exception as error:  # A peer may need a compiler, or another GPU.
            entry.note = f"did not run: {type(error).__name__}"
        else:
            if entry.within(most_error):
                runs[name] = run

    for kernel in _CUDA_KERNELS if setup.device.type == "cuda" else [None]:
        name = _SDPA if kernel is None else f"{_SDPA} ({kernel.name.lower()})"
        enter(name, functools.partial(problem.sdpa, kernel), problem.dense)
    if not problem.mask.all():
        enter(_FLEX, problem.flex, problem.masked)
    for peer in _PEERS if setup.device.type == _PEERS_DEVICE else ():
        if find_spec(peer.package):
            enter(peer.name, functools.partial(problem.peer, peer), problem.dense, peer.limit)
    case.entries.append(ours)
    if not case.passed:
        return case
    extras: dict[str, Callable[[], object]] = {
        f"{method} planning": functools.partial(problem.plan, method) for method in ("rainfusion", "adaptive")
    }
    if setup.device.type == "cpu" and not native.why_missing():
        extras[_PEAK] = functools.partial(native.multiply_adds, _PEAK_TASKS * torch.get_num_threads())
    results = {name: run() for name, run in extras.items()}
    case.entries += (entries := [ContenderTimes(name, note="on top, in a sparse_attention call") for name in extras])
    time_interleaved(case, {**runs, OURS: problem.ours, **extras}, setup)
    for entry in entries:
        entry.speed_up = None
        if isinstance(done := results[entry.name], int) and entry.seconds and ours.seconds:
            entry.note = f"{2 * done / entry.seconds / 1e9:.0f} GFLOP/s"
            ours.note += f", {problem.multiply_adds() / ours.seconds / (done / entry.seconds):.1%} of the peak"
    return case


def half_types(setup: BenchSetup) -> Iterator[Case]:
    """The same call in each type, with float32 as the baseline."""
    for head_size in HEAD_SIZES:
        tokens = setup.tokens or CPU_TOKENS
        case, runs = Case(f"block_sparse_attention by type: {tokens} tokens, head size {head_size}"), {}
        for dtype in native.DTYPES:
            problem = _Problem(setup.device, dtype, tokens, head_size)
            checked, entry, _ = problem.checked_case()
            entry.name, entry.is_baseline, runs[str(dtype)] = str(dtype), dtype == torch.float32, problem.ours
            case.entries.append(entry)
            case.passed &= checked.passed
        if case.passed:
            time_interleaved(case, runs, setup)
        yield case


def scaling(setup: BenchSetup) -> Iterator[Case]:
    """A long sequence beside a tenth of it: the time for each kept block, and the working memory."""
    longest = setup.tokens or HUNYUAN_720P
    problems = [_Problem(setup.device, setup.dtype, tokens, 128, heads=2) for tokens in (longest // 10, longest)]
    case = Case(f"block_sparse_attention by length: head size 128, {setup.dtype}, a fifth of the blocks kept")
    for problem in problems:
        checked, entry, _ = problem.checked_case()
        entry.name = f"{problem.qkv.shape[3]} tokens"
        case.entries.append(entry)
        case.passed &= checked.passed
    if case.passed:
        time_interleaved(case, {e.name: p.ours for e, p in zip(case.entries, problems, strict=True)}, setup)
    for entry, problem in zip(case.entries, problems, strict=True):
        if entry.seconds:
            q, k, v = problem.qkv
            whole = functools.partial(sparse_attention, q, k, v, grid=grid_of(q.shape[2]), method="adaptive")
            per_block = entry.seconds / int(problem.mask.sum())
            entry.note = f"{per_block * 1e6:.1f} µs a block; in an adaptive call, {memory_note(whole, (q, k, v))}"
    yield case


def precision(setup: BenchSetup) -> Iterator[Case]:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for head_size in HEAD_SIZES:
            peer, ours, limit = _Problem(setup.device, dtype, setup.tokens or CPU_TOKENS, head_size).check()
            yield Case(f"precision: head size {head_size}, {dtype}", [peer, ours], passed=ours.within(limit))
