"""Run by torchrun with two processes: compares split pipelines with the same ones in one process."""

from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

from mindsd_kit import MindsdError, patch, unpatch
from tests.support import examples, families, oracle, pipelines

CONFIG = {"sparsity": 0.7, "dense_first_steps": 1, "min_tokens": 0, "strict": True}


def compare(job, users_own=False, **call):
    plain = job(**call)
    with patch(job.pipe, CONFIG) as handle:
        expected, alone = job(**call), handle.report()
    if users_own:
        with mock.patch.object(torch.accelerator, "device_count", return_value=1):
            job.model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
    handle = patch(job.pipe, CONFIG, ulysses=1 if users_own else 2)
    assert job.model._parallel_config is not None
    assert getattr(job.pipe, "transformer_2", None) is None or job.pipe.transformer_2._parallel_config is not None
    # Rounding may change a plan, so the split run only has to be far closer to the sparse one than dense is.
    assert oracle.error(job(**call), expected) < 0.05 * oracle.error(plain, expected)
    if dist.get_rank() == 0:  # One rank may ask alone.
        report = handle.report()
        assert (report.sparse_calls, report.dense_calls) == (alone.sparse_calls, alone.dense_calls)
        assert report.work == pytest.approx(alone.work, rel=0.02)
        assert report.notes == ("covers 2 ranks",)
    if users_own:
        with pytest.raises(MindsdError, match="cannot be combined"):
            patch(job.pipe, cache={"threshold": 0.1})
    else:
        unpatch(job.pipe)
        assert torch.equal(job(**call), plain)


if __name__ == "__main__":
    compare(pipelines.wan(experts=2), height=16 * 13, width=16 * 17)  # an odd number of tokens
    compare(pipelines.wan(expand_timesteps=True))
    compare(pipelines.flux(), height=16 * 29, width=16 * 37)  # odd text, and an odd picture
    offloaded = pipelines.flux()
    offloaded.pipe.enable_model_cpu_offload(device="cpu")
    compare(offloaded)
    with patch(offloaded.pipe, CONFIG, ulysses=2):
        assert torch.equal(offloaded(), offloaded())
        offloaded.model.set_attn_processor(FluxAttnProcessor())
        with pytest.raises(MindsdError, match="load adapters first"):
            offloaded()
    compare(pipelines.wan(), users_own=True)
    flux = pipelines.flux()
    compare(flux, users_own=True, prompt_embeds=flux.arguments["prompt_embeds"][:, :10])
    qwen, _ = families.build("qwen_image")
    text = {key: x[:, :10] for key, x in qwen.arguments.items() if key.startswith("prompt_")}
    compare(qwen, **text, height=480, width=512, latents=None)
    compare(families.build("flux_2")[0], height=480, width=512, latents=None)
    examples.run("several_devices", pipelines.complete_wan())
    print("all compared")
