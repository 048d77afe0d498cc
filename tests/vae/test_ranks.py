"""The decode split by rows."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mindsd_kit.vae import DecodeRanks, decode_in_chunks, limit_memory
from tests.support import vaes


class ThreadGroup:
    """What decoding uses of `parallel.groups.Group`, among threads."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def gather_objects(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def gather(self, x):
        parts = self.gather_objects(x.clone())
        assert {part.shape for part in parts} == {x.shape}
        return parts


def on_ranks(name, inputs, sequence, guidance=1, limit=None):
    shared = {("row", index): sequence for index in range(guidance)} | {
        ("column", i): guidance for i in range(sequence)
    }
    shared = {key: ([None] * size, threading.Barrier(size, timeout=60)) for key, size in shared.items()}
    models = [vaes.build(name) for _ in range(sequence * guidance)]

    def run(rank):
        row, column = divmod(rank, sequence)
        groups = [ThreadGroup(column, *shared["row", row]), ThreadGroup(row, *shared["column", column])]
        decoder = vaes.fast(models[rank], DecodeRanks([group for group in groups if group.size > 1]))
        limit_memory(models[rank], limit if rank == 1 else None)
        return torch.cat(list(decode_in_chunks(models[rank], *inputs)), dim=2), decoder.note

    with ThreadPoolExecutor(len(models)) as pool:
        return list(pool.map(run, range(len(models))))


@pytest.mark.parametrize(
    ("name", "frames", "sequence", "guidance"),
    [
        ("wan", 2, 3, 1),
        ("kl", 1, 2, 2),
        *(pytest.param(name, frames, 2, 1, marks=pytest.mark.full) for name in vaes.BUILDERS for frames in (1, 5)),
    ],
)
def test_uneven_shares_equal_one_device(name, frames, sequence, guidance):
    inputs = vaes.inputs(name, frames, rows=2 * sequence * guidance + 1, columns=2, samples=2)
    expected = vaes.build(name).decode(*inputs).sample
    for result, note in on_ranks(name, inputs, sequence, guidance):
        assert vaes.psnr(result, expected) > 90
        assert f"split over {sequence * guidance} ranks" in note


def test_too_few_rows_are_not_split():
    assert "split" not in on_ranks("kl", vaes.inputs("kl", 1, rows=3), 2)[0][1]


def test_ranks_take_the_tiles_of_the_one_with_least_memory():
    (first, note), (second, other_note) = on_ranks("kl", vaes.inputs("kl", 1, 5, 40), 2, limit=1000)
    assert torch.equal(first, second)
    assert "tiles of" in note == other_note


_WORKER = """
import torch
from mindsd_kit import patch
from tests.support import vaes
from tests.vae.test_decoding import wan_job

job = wan_job()
job.arguments["height"] = 48
expected = job()
handle = patch(job.pipe, "dense", decode="fast", guidance_parallel=True)
assert vaes.psnr(job(), expected) > 90
assert any("split over 2 ranks" in note for note in handle.report().notes), handle.report().notes
if torch.distributed.get_rank() == 0:  # Outside the pipeline's call, a rank may decode alone.
    with torch.no_grad():
        job.pipe.vae.decode(torch.randn(1, 4, 1, 6, 2))
torch.distributed.destroy_process_group()
"""


@pytest.mark.full
def test_a_pipeline_on_two_processes(pytestconfig):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
    command = [*launch, sys.executable, "-c", _WORKER]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
