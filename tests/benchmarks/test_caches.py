"""The benchmark of the step caches, and the real checkpoint that it runs."""

import os
import subprocess
import sys

import pytest

from benchmarks import caches

_SIZE = {"prompt": "a red circle", "num_frames": 1, "height": 16, "width": 16}


@pytest.mark.full
@pytest.mark.parametrize("study", ["guided", "peers"])
def test_contenders_are_scored_and_leave_nothing_behind(study):
    if study == "peers":
        pytest.importorskip("cache_dit")
    contenders = {**caches.STUDIES[study], "again": caches.Contender()}
    runs = caches.measure(caches.load(study), contenders, {1: _SIZE})
    assert runs["replay, 16 passes"][0].psnr > 25
    assert runs["replay, 16 passes"][0].estimate is not None
    assert runs["again"][0].psnr > 90


_REAL = """
from benchmarks import caches
contenders = {name: caches.STUDIES["cifar"][name] for name in ("replay, 16 passes", "16 plain steps")}
_, (cached,), (fewer,) = caches.measure(caches.load("cifar"), contenders, {caches.FIRST_SEED: {}}).values()
print(cached.psnr, cached.estimate, fewer.psnr)
"""


@pytest.mark.full
def test_the_real_checkpoint_stays_close_at_a_third_of_the_passes():
    """In a process of its own, because the hub's client reads HF_HUB_OFFLINE when it is imported."""
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    done = subprocess.run([sys.executable, "-c", _REAL], env=online, stdout=subprocess.PIPE, text=True, check=True)
    cached, estimate, fewer = map(float, done.stdout.split()[-3:])
    assert cached > max(43, fewer + 12)
    assert estimate == pytest.approx(cached, abs=8)  # Only four results in five are within 6 dB.
