"""Dealing heads to ranks, simulated with the recorded work of real heads."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from mindsd_kit.parallel.dealing import busiest, deal

PAGE = (Path(__file__).parents[2] / "docs/devices.md").read_text()
RECORDED = json.loads(Path(__file__).with_name("head_work.json").read_text())
WAN_14B, HUNYUAN = 40, 24


def simulate(source, heads, ranks):
    """In plain order, and dealt."""
    pool, draw, loads = np.array(RECORDED[source]), np.random.default_rng(0), []
    for _ in range(200):
        kept, work = pool[draw.integers(len(pool), size=heads)].T
        loads.append([busiest(work, hands) for hands in (np.arange(heads).reshape(ranks, -1), deal(kept, ranks))])
    return np.mean(loads, axis=0)


@pytest.mark.parametrize("heads", [WAN_14B, HUNYUAN])
@pytest.mark.parametrize("source", RECORDED)
def test_the_docs_have_the_simulated_loads(source, heads):
    loads = [simulate(source, heads, ranks) for ranks in (4, 8)]
    assert f"| {source} | {heads} | " + " | ".join(f"{load:.2f}" for load in np.ravel(loads)) + " |" in PAGE
    assert all(dealt < plain for plain, dealt in loads)


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.parametrize("source", ["V-JEPA 2", "DINOv2"])
def test_steady_heads_of_wan_14b_end_within_a_tenth_of_the_mean(source, ranks):
    assert simulate(source, WAN_14B, ranks)[1] < 1.1


@pytest.mark.parametrize("seed", range(10))
def test_a_deal_has_every_head_once_and_is_near_the_best(seed):
    work = np.random.default_rng(seed).uniform(0.05, 1, 8)
    hands = deal(work, 2)
    assert (hands.shape, sorted(hands.ravel())) == ((2, 4), list(range(8)))
    halves = (sum(half) for half in itertools.combinations(work, 4))
    best = min(max(half, work.sum() - half) for half in halves) / (work.sum() / 2)
    assert best - 1e-9 <= busiest(work, hands) <= best + 0.05


@pytest.mark.parametrize("work", [0.0, 1.0])
def test_equal_heads_end_the_search(work):
    assert busiest(np.full(12, work), deal(np.full(12, work), 4)) == 1
