"""A form of the Gluon kernel has stalled once, which no first-use check would catch. So launch it very often."""

import itertools
import multiprocessing
import random
import time

import pytest
import torch

from mindsd_kit.kernels import gpu
from mindsd_kit.kernels.attention.execute import empty_output
from mindsd_kit.kernels.attention.triton import HOPPER, PORTABLE
from mindsd_kit.plan import BlockPlan, block_count
from tests.support import oracle
from tests.support.devices import DEVICE

pytestmark = pytest.mark.full
LAUNCHES, ROUND = 40_000, 50
# Heads, queries and keys. The first has many more programs than the device has room for, and the last a single tile.
SHAPES = [(12, 4100, 17_000), (3, 700, 2500), (1, 128, 40)]


def problem(shape, k_block, precision, device):
    """Rows keep from nothing to everything, so lists end at every stage and in both phases."""
    heads, q_len, k_len = shape
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    q, k, v = (x.to(device) for x in oracle.random_qkv(1, heads, q_len, k_len, 128, dtype=dtype))
    rows = (1, heads, block_count(q_len, 128))
    mask = torch.rand(*rows, block_count(k_len, k_block)) < (1.4 * torch.rand(*rows, 1) - 0.2)
    plan = BlockPlan(mask, (128, k_block), summary_size=32 * (k_block != 64), precision=precision).to(device)

    def run(kernel):
        out = empty_output(q, v).fill_(torch.nan)
        kernel.run(q, k, v, plan, 0.1, out, q.new_empty(q.shape[:3], dtype=torch.float32))
        return out

    return run


def soak(beat, launches, shapes, device):
    """Every result must have the bits of the first, while another stream takes multiprocessors and bandwidth away."""
    problems = []
    for shape, k_block, precision in itertools.product(shapes, (32, 64, 128), ("full", "8bit")):
        run = problem(shape, k_block, precision, device)
        first = run(HOPPER)
        assert oracle.error(first, run(PORTABLE).double()) < (0.06 if precision == "8bit" else 0.01)
        problems.append((run, first, (shape, k_block, precision)))
        beat(0)
    module, noise = torch.get_device_module(device), torch.ones(2**24, device=device)
    elsewhere, pick = module.Stream(), random.Random(0)
    for done in range(0, launches, ROUND):
        chosen, differs = pick.choices(problems, k=min(ROUND, launches - done)), []
        for run, first, _ in chosen:
            with module.stream(elsewhere):
                noise[: 2 ** pick.randint(8, 24)].neg_()
            differs.append((run(HOPPER) != first).any())
        assert not [what for (*_, what), bad in zip(chosen, torch.stack(differs).tolist(), strict=True) if bad]
        beat(done + len(chosen))


def watched(function, *arguments, patience):
    """Runs `function(beat, *arguments)`, and returns its last beat. A stalled kernel ends only with its process."""
    context = multiprocessing.get_context("spawn")
    beats, sender = context.Pipe(duplex=False)
    process, last = context.Process(target=function, args=(sender.send, *arguments)), 0
    process.start()
    sender.close()
    try:
        while beats.poll(patience[last > 0]):
            last = beats.recv()
        pytest.fail(f"it stalled after {last} launches")
    except EOFError:
        process.join(patience[0])
        assert process.exitcode == 0
    finally:
        process.kill()
    return last


@pytest.mark.skipif(DEVICE.type != "cuda" or gpu.architecture(DEVICE) != "sm_90", reason="needs an sm_90 GPU")
def test_soak():
    # Seconds between beats: while it compiles, and afterwards.
    assert watched(soak, LAUNCHES, SHAPES, DEVICE, patience=(120, 10)) == LAUNCHES


def warm_up(beat):
    from tests.support.gluon_model import modelled_hopper

    with modelled_hopper():
        soak(beat, 3, SHAPES[-1:], DEVICE)


@pytest.mark.skipif(not gpu.interpreted() or bool(gpu.why_missing()), reason="needs Triton's interpreter")
def test_a_short_soak_on_the_model_of_sm_90():
    assert watched(warm_up, patience=(300, 300)) == 3


def stall(beat):
    beat(7)
    time.sleep(600)


def test_the_watchdog_ends_a_stall():
    with pytest.raises(pytest.fail.Exception, match="stalled after 7 launches"):
        watched(stall, patience=(300, 0.1))
