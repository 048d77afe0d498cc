"""Whole `adaptive` calls at the lengths of real videos, with ordering and planning."""

import copy
import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

from mindsd_kit import layers
from mindsd_kit.evaluate.bench.memory import memory_note
from mindsd_kit.evaluate.bench.sparse_kernel import FLOAT32_LIMIT, WAN_480P, grid_of
from mindsd_kit.evaluate.float64 import relative_error
from mindsd_kit.evaluate.timing import OURS, BenchSetup, Case, ContenderTimes, time_interleaved
from mindsd_kit.kernels.attention import reference
from mindsd_kit.kernels.ordering import reorder
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.methods.table import plan_blocks

SPARSITY = 0.8
WAN_BLOCK = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
_SDPA = "dense SDPA"


def adaptive(setup: BenchSetup) -> Iterator[Case]:
    grid = grid_of(setup.tokens or WAN_480P)
    heads = 2 if setup.device.type == "cpu" else 12
    noise = torch.randn(3, 1, math.prod(grid), heads, 128, generator=torch.Generator().manual_seed(0))
    q, k, v = noise.to(setup.device, setup.dtype).transpose(2, 3)  # stored as a model's projections are
    ours = functools.partial(layers.sparse_attention, q, k, v, grid=grid, method="adaptive", sparsity=SPARSITY)
    dense = functools.partial(F.scaled_dot_product_attention, q, k, v)
    plan = functools.partial(
        plan_blocks, "adaptive", q, k, TokenLayout((Span.of_grid(grid),)), SPARSITY, None, 128**-0.5, v=v
    )

    call = ContenderTimes(OURS, _first_block_error(q, k, v, plan(), ours()), note=memory_note(ours, (q, k, v)))
    plans = {"planning": plan, "planning with max_error": functools.partial(plan, max_error=0.1)}
    title = f"sparse_attention: adaptive, grid {'×'.join(map(str, grid))}, {heads} heads of 128, {setup.dtype}"
    case = Case(title, [ContenderTimes(_SDPA, is_baseline=True), call, *map(ContenderTimes, plans)])
    case.passed = call.within(max(FLOAT32_LIMIT, 2 * torch.finfo(setup.dtype).eps))
    if case.passed:
        time_interleaved(case, {_SDPA: dense, OURS: ours, **plans}, setup)
    for entry in case.entries[2:]:
        if entry.seconds and call.seconds:
            entry.speed_up, entry.note = None, f"{entry.seconds / call.seconds:.1%} of the call"
    yield case


def _first_block_error(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: BlockPlan, out: torch.Tensor) -> float:
    """Against the reference back end on the same plan."""
    rows = plan.orders(q, k)[0][:, :, : plan.block_size[0]]
    first = replace(plan, block_mask=plan.block_mask[:, :, :1], query_order=None)
    expected, _ = reference.compute(reorder(q, rows), k, v, first, q.shape[3] ** -0.5)
    return relative_error(reorder(out, rows), expected.cpu().double())


def wan_block(setup: BenchSetup) -> Iterator[Case]:
    """A model of one block, with random weights. Its embeddings add about a hundredth to the arithmetic."""
    from diffusers import WanTransformer3DModel

    from mindsd_kit.patching import patch

    frames, height, width = grid = grid_of(setup.tokens or WAN_480P)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        plain = WanTransformer3DModel(**WAN_BLOCK, num_layers=1, text_dim=256, rope_max_seq_len=max(grid)).eval()
        latents, text = torch.randn(1, 16, frames, 2 * height, 2 * width), torch.randn(1, 512, 256)
    patched = copy.deepcopy(torch.nn.Module.to(plain, setup.device, setup.dtype))
    handle = patch(patched, {"method": "adaptive", "sparsity": SPARSITY, "min_tokens": 0})
    inputs = (
        latents.to(setup.device, setup.dtype),
        torch.tensor([500.0], device=setup.device),
        text.to(setup.device, setup.dtype),
    )
    outputs: dict[str, torch.Tensor] = {}

    def run(name: str, model: torch.nn.Module) -> None:
        outputs[name] = model(*inputs)[0]

    entry = ContenderTimes(OURS)
    case = Case(
        f"one Wan block: grid {'×'.join(map(str, grid))}, {setup.dtype}",
        [ContenderTimes("unpatched", is_baseline=True), entry],
    )
    time_interleaved(
        case,
        {name: functools.partial(run, name, model) for name, model in (("unpatched", plain), (OURS, patched))},
        setup,
    )
    entry.error = relative_error(outputs[OURS], outputs["unpatched"].cpu().double())
    work = handle.report().work
    entry.note = "no call was sparse" if work is None else f"attention does {work:.1%} of the dense work"
    yield case
