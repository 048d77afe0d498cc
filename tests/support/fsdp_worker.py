"""Run by torchrun with two processes: the example's DiT, sharded, against the same model in one piece."""

import runpy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from mindsd_kit import SparseAttention
from tests.support import examples, oracle

CONFIG = {"sparsity": 0.7, "dense_first_steps": 1, "min_tokens": 0, "strict": True}
RULES = [{"layers": "60%-100%", "method": "window"}, {"layers": 1, "max_error": 0.05}]
example = runpy.run_path(examples.FOLDER / "own_model.py")


def build(**overrides):
    torch.manual_seed(0)
    attention = SparseAttention({**CONFIG, "rules": RULES}, **overrides)
    return example["DiT"](attention), attention


def inputs():
    """Each rank has a job of its own size, so a call that waited for the other rank's plan would fail."""
    torch.manual_seed(1 + dist.get_rank())
    return torch.randn(1, 4, 13, 17 + dist.get_rank(), 4), torch.randn(1, 1, 9, 11, 4), torch.randn(1, 7, 64)


def run(model, attention):
    return example["sample"](model, attention, *inputs(), steps=2), attention.report()


def shard(model, **options):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    assert 2 * model.blocks[0].qkv.weight.to_local().numel() == model.blocks[0].qkv.weight.numel()
    return model


def wrap(model):
    policy = ModuleWrapPolicy([example["Block"]])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    expected, alone = run(*build())
    assert (alone.sparse_calls, alone.dense_calls) == (3, {"dense_first_steps": 3})
    assert alone.worst_layer.layer == 1
    assert oracle.error(expected, run(*build(method="dense", rules=[]))[0]) > 1e-4
    for sharded in (shard, wrap):
        model, attention = build()
        out, report = run(sharded(model), attention)
        assert torch.equal(out, expected)
        assert report == alone

    model, attention = build()
    out, report = run(shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), attention)
    assert oracle.error(out, expected) < 3 * oracle.TOLERANCE[torch.bfloat16]  # three layers
    assert report.sparse_calls == 3
    dist.destroy_process_group()
    print("all compared")
