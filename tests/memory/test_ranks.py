"""The plan on two ranks, which this file also runs as."""

import subprocess
import sys

import numpy as np
import pytest

from mindsd_kit import Session
from mindsd_kit.loading.memory.placement import turn_of
from mindsd_kit.parallel.sharding import shard_count
from tests.support.placed import SIZE, heavy_wan


@pytest.mark.full
def test_two_ranks_shard_what_one_would_stream_and_stream_what_does_not_fit_so(tmp_path):
    heavy_wan(experts=1, blocks=30).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    subprocess.run([*command, "-m", "tests.memory.test_ranks", tmp_path], check=True, timeout=500)


def _on_each_rank(folder):
    results = []
    for options, shards, streams in (
        ({}, 1, False),
        ({"memory": "132MB"}, 2, False),
        ({"memory": "132MB", "shard_weights": False}, 1, True),
        ({"memory": "40MB"}, 1, True),
    ):
        session = Session(folder, "dense", device="cpu", ulysses=2, **options)
        results.append(session.generate("a cat", **SIZE, steps=2, guidance=1, max_sequence_length=8).frames)
        model = session.load().transformer
        assert (shard_count(model), bool(turn_of(model) and turn_of(model).stream)) == (shards, streams)
        assert np.array_equal(results[-1], results[0])


if __name__ == "__main__":
    _on_each_rank(sys.argv[1])
