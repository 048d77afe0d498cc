"""The patch together with what people already use, applied in either order."""

from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

from mindsd_kit import patch, unpatch
from tests.support import families, oracle, pipelines

EXACT = {"sparsity": 0, "min_tokens": 0, "strict": True}


def load_lora(job):
    weights = {}
    for name, module in job.model.named_modules():
        if name.endswith(("to_q", "to_v")):
            weights[f"transformer.{name}.lora_A.weight"] = torch.randn(2, module.in_features) / 4
            weights[f"transformer.{name}.lora_B.weight"] = torch.randn(module.out_features, 2) / 4
    job.pipe.load_lora_weights(weights)


def fuse_lora(job):
    load_lora(job)
    job.pipe.fuse_lora()
    job.pipe.unload_lora_weights()


def unload_lora(job):
    load_lora(job)
    job()
    job.pipe.unload_lora_weights()


def fuse_qkv(job):
    job.model.fuse_qkv_projections()


def ip_adapter(job):
    job.model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(48, 8))
    job.arguments["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(1, 4, 8)]}


def model_offload(job):
    job.pipe.enable_model_cpu_offload(device="cpu")


def group_offload(job):
    job.model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)


def quantise(job):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(job.model, Int8WeightOnlyConfig())


def first_block_cache(job):
    job.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e6))


def taylor_seer(job):
    config = diffusers.TaylorSeerCacheConfig(
        cache_interval=2,
        cache_identifiers=[r".*\.attn1?"],
        disable_cache_before_step=1,
        taylor_factors_dtype=torch.float32,
    )
    job.model.enable_cache(config)


def attention_broadcast(job):
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
    )
    job.model.enable_cache(config)


def cache_dit(job):
    import cache_dit

    # It patches the pipeline's class, so that gets a subclass of its own.
    job.pipe.__class__ = type(type(job.pipe).__name__, (type(job.pipe),), {})
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.99, enable_separate_cfg=False
    )
    cache_dit.enable_cache(job.pipe, cache_config=config)


CHANGES = [load_lora, fuse_lora, unload_lora, fuse_qkv, model_offload, group_offload, quantise]
CACHES = [first_block_cache, taylor_seer, attention_broadcast, cache_dit]


@pytest.mark.parametrize("patched_first", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("wan", change) for change in CHANGES + CACHES),
        *(pytest.param("flux", change, marks=pytest.mark.full) for change in CHANGES + CACHES),
        ("flux", ip_adapter),
        ("cogvideox", fuse_qkv),
    ],
)
def test_same_result_as_without_the_patch(name, change, patched_first):
    plain, facts = families.build(name)
    original = plain()
    plain, _ = families.build(name)
    change(plain)
    expected = plain()
    assert torch.equal(expected, original) or change is not unload_lora
    assert oracle.error(expected, original) > 1e-5 or change in (unload_lora, fuse_qkv, model_offload, group_offload)

    job, _ = families.build(name)
    handle = patched_first and patch(job.pipe, EXACT)
    change(job)
    handle = handle or patch(job.pipe, EXACT)
    oracle.assert_matches(job(), expected)
    calls, every_call = handle.report().sparse_calls, facts.layers * pipelines.STEPS
    assert 0 < calls < every_call if change in CACHES else calls == every_call
    unpatch(job.pipe)
    assert torch.equal(job(), expected)


def test_a_patched_pipeline_saves_and_loads_as_a_stock_one(tmp_path):
    pipe = pipelines.complete_wan()
    patch(pipe, cache={"threshold": 0.1})
    pipe.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.transformer.state_dict(), pipe.transformer.state_dict())
    assert type(loaded.transformer.blocks[0].attn1) is type(pipelines.wan_transformer().blocks[0].attn1)


@pytest.mark.full
def test_two_pipelines_with_different_configs_in_two_threads():
    jobs = [pipelines.wan(), pipelines.wan()]
    handles = [patch(jobs[0].pipe, "rainfusion"), patch(jobs[1].pipe, {"method": "window", "dense_first_steps": 1})]
    expected = [(job(), handle.report()) for job, handle in zip(jobs, handles, strict=True)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda job: [job() for _ in range(3)], jobs))
    for runs, handle, (latents, report) in zip(results, handles, expected, strict=True):
        assert all(torch.equal(run, latents) for run in runs)
        assert handle.report() == report
