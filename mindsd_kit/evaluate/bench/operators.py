"""The dense operators, each beside the code that it replaces."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from mindsd_kit import layers
from mindsd_kit.evaluate.bench.memory import peak_bytes
from mindsd_kit.evaluate.float64 import relative_error
from mindsd_kit.evaluate.timing import OURS, BenchSetup, Case, ContenderTimes, time_interleaved

Run = Callable[[], torch.Tensor]

SAM_SIDE, SWIN_SHAPE = 64, (32, 56, 56, 96)


def compare_with_peer(title: str, peer_name: str, peer: Run, ours: Run, setup: BenchSetup, exact: bool = False) -> Case:
    """Check our result against the peer's, then time both."""
    difference = relative_error(ours(), peer().cpu().double())
    limit = 0 if exact else max(1e-5, 2 * torch.finfo(setup.dtype).eps)
    case = Case(
        f"{title}, {setup.dtype}",
        [ContenderTimes(peer_name, is_baseline=True), entry := ContenderTimes(OURS, difference)],
    )
    case.passed = entry.within(limit)
    if case.passed:
        time_interleaved(case, {peer_name: peer, OURS: ours}, setup)
    return case


def _random(setup: BenchSetup, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(setup.device, setup.dtype)


def rel_pos(setup: BenchSetup) -> Iterator[Case]:
    from transformers import SamVisionConfig
    from transformers.models.sam.modeling_sam import SamVisionSdpaAttention

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        ours = layers.RelPosAttention(768, 12, True, True, rel_pos_zero_init=False, input_size=(SAM_SIDE, SAM_SIDE))
        peer = SamVisionSdpaAttention(SamVisionConfig(image_size=16 * SAM_SIDE), window_size=0)
    peer.load_state_dict(ours.state_dict())
    for module in (peer, ours):
        module.to(setup.device, setup.dtype).eval()
    x = _random(setup, 1, SAM_SIDE, SAM_SIDE, 768)
    runs = (lambda: peer(x)[0], lambda: ours(x))
    case = compare_with_peer(
        f"RelPosAttention: {SAM_SIDE}×{SAM_SIDE}, 12 heads, width 768", "transformers (SDPA)", *runs, setup
    )
    for entry, run in zip(case.entries, runs, strict=True):
        entry.peak_bytes = peak_bytes(run, setup.device)
    yield case


def roll(setup: BenchSetup) -> Iterator[Case]:
    x = _random(setup, *SWIN_SHAPE)
    peer, ours = (functools.partial(function, x, (-3, -3), (1, 2)) for function in (torch.roll, layers.roll))
    yield compare_with_peer(f"roll: {SWIN_SHAPE}", "torch.roll", peer, ours, setup, exact=True)


def fused(setup: BenchSetup) -> Iterator[Case]:
    long = (setup.tokens or 8192) // 2
    short = long // 4
    padding = (torch.arange(short, device=setup.device) < 0.9 * short)[None, None, None]
    for label, heads, tokens, size, mask, causal in (
        ("no mask", 4, long, 64, None, False),
        ("no mask", 12, short, 128, None, False),
        ("causal", 12, short, 64, None, True),
        ("padding mask", 12, short, 64, padding, False),
    ):
        q, k, v = _random(setup, 3, 1, heads, tokens, size)
        peer = functools.partial(F.scaled_dot_product_attention, q, k, v, mask, is_causal=causal)
        ours = functools.partial(layers.fused_attention, q, k, v, mask=mask, causal=causal)
        yield compare_with_peer(
            f"fused_attention: {tokens} tokens, {heads} heads of {size}, {label}", "SDPA", peer, ours, setup
        )
