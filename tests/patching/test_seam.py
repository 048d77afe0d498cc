"""The patch beside other attention back ends, masks, adapters and torch.compile."""

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, attention_backend
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from torch._dynamo.testing import CompileCounterWithBackend

from mindsd_kit import MindsdError, patch, unpatch
from tests.support import oracle, pipelines

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def flex_calls(monkeypatch):
    """The key lengths of the calls that reach diffusers' real flex back end."""
    lengths, real = [], _AttentionBackendRegistry._backends[AttentionBackendName.FLEX]

    def spy(**arguments):
        lengths.append(arguments["key"].shape[1])
        return real(**arguments)

    monkeypatch.setitem(_AttentionBackendRegistry._backends, AttentionBackendName.FLEX, spy)
    monkeypatch.setattr(_AttentionBackendRegistry, "_active_backend", AttentionBackendName.NATIVE)
    return lengths


@pytest.mark.parametrize("when", ["before", "after", "globally"])
def test_sparse_calls_reach_us_and_dense_calls_keep_flex(job, flex_calls, when):
    model = job.pipe.transformer
    with patch(job.pipe, {"dense_first_layers": 1}):
        expected = job(num_inference_steps=2)

    if when == "before":
        model.set_attention_backend("flex")
    handle = patch(job.pipe, {"dense_first_layers": 1})
    if when == "after":
        model.set_attention_backend("flex")
    choices = [processor._attention_backend for processor in model.attn_processors.values()]
    with attention_backend("flex" if when == "globally" else "native"):
        oracle.assert_matches(job(num_inference_steps=2), expected)
        assert handle.report().sparse_calls == 4
        assert sum(length > 1000 for length in flex_calls) == 2
        unpatch(job.pipe)
        flex_calls.clear()
        job(num_inference_steps=1)
    assert sum(length > 1000 for length in flex_calls) == 3
    assert [processor._attention_backend for processor in model.attn_processors.values()] == choices


def test_a_mask_that_we_cannot_honour_runs_on_the_chosen_kernel(flex_calls):
    job, tokens = pipelines.flux(), pipelines.TEXT_LEN + 30 * 38
    job.pipe.transformer.set_attention_backend("flex")
    call = {"num_inference_steps": 1, "joint_attention_kwargs": {"attention_mask": torch.randn(1, 1, tokens, tokens)}}
    expected = job(**call)
    handle = patch(job.pipe, "rainfusion")
    assert torch.equal(job(**call), expected)
    assert len(flex_calls) == 6
    assert handle.report().dense_calls == {"a mask other than key padding": 3}

    patch(job.pipe, "rainfusion", strict=True)
    with pytest.raises(MindsdError, match="a mask other than"):
        job(**call)
    assert {processor._attention_backend for processor in job.pipe.transformer.attn_processors.values()} == {"flex"}


def test_a_padding_mask_runs_sparse():
    job = pipelines.flux()
    real = torch.arange(pipelines.TEXT_LEN + 30 * 38)[None] > 4
    expected = job(joint_attention_kwargs={"attention_mask": real})
    handle = patch(job.pipe, {"sparsity": 0})
    oracle.assert_matches(job(joint_attention_kwargs={"attention_mask": real}), expected)
    assert not handle.report().dense_calls


def test_a_processor_without_sdpa_is_reported():
    job = pipelines.wan()
    job.pipe.transformer.blocks[0].attn1.processor = lambda attention, hidden_states, *_: hidden_states
    handle = patch(job.pipe, "rainfusion")
    job()
    assert handle.report().dense_calls == {"the attention processor made no SDPA call": pipelines.STEPS}


def test_ip_adapter_cross_attention_passes_through():
    job = pipelines.flux()
    model = job.pipe.transformer
    model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(48, 8))
    call = {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(1, 4, 8)]}}
    expected = job(**call)
    handle = patch(job.pipe, {"sparsity": 0})
    oracle.assert_matches(job(**call), expected)
    assert (handle.report().sparse_calls, handle.report().dense_calls) == (12, {})


def test_fused_projections_and_a_cache_added_after_patching(job):
    handle = patch(job.pipe, {"sparsity": 0})
    expected = job()
    job.pipe.transformer.fuse_qkv_projections()
    job.pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0))
    oracle.assert_matches(job(), expected)
    assert handle.report().sparse_calls == 12


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_compiles_without_a_graph_for_each_step_or_layer(job, scope):
    model = job.pipe.transformer
    handle = patch(job.pipe, "rainfusion", dense_first_steps=1, dense_first_layers=1)
    expected, report = job(), handle.report()

    def run_compiled():
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        if scope == "blocks":
            model.compile_repeated_blocks(fullgraph=True, backend=counter)
        else:
            job.pipe.transformer = torch.compile(model, fullgraph=True, backend=counter)
        return job(), counter.frame_count

    latents, graphs = run_compiled()
    oracle.assert_matches(latents, expected)
    assert handle.report() == report
    unpatch(job.pipe)
    hook_graphs = 1 if scope == "model" else 0
    assert graphs == run_compiled()[1] + hook_graphs
