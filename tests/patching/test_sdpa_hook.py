"""The patch beside other attention back ends, masks and torch.compile."""

import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, attention_backend
from torch._dynamo.testing import CompileCounterWithBackend

from mindsd_kit import MindsdError, patch, unpatch
from tests.support import families, oracle, pipelines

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


@pytest.mark.parametrize("when", ["before", *(pytest.param(x, marks=pytest.mark.full) for x in ("after", "globally"))])
@pytest.mark.usefixtures("short_sequences_are_sparse")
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


@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_a_padding_mask_runs_sparse():
    job = pipelines.flux()
    real = torch.arange(pipelines.TEXT_LEN + 30 * 38)[None] > 4
    expected = job(joint_attention_kwargs={"attention_mask": real})
    handle = patch(job.pipe, {"sparsity": 0})
    oracle.assert_matches(job(joint_attention_kwargs={"attention_mask": real}), expected)
    assert not handle.report().dense_calls


def test_a_processor_without_sdpa_is_reported():
    job = pipelines.wan()
    job.pipe.transformer.blocks[0].attn1.processor = lambda attention, hidden_states, *_: attention.to_v(hidden_states)
    handle = patch(job.pipe, "rainfusion")
    job()
    assert handle.report().dense_calls == {"the attention processor made no SDPA call": pipelines.STEPS}


@torch.no_grad()
def test_a_block_borrowed_between_passes_does_not_use_their_layout():
    job = pipelines.wan()
    handle = patch(job.pipe, "rainfusion")
    job(num_inference_steps=1)
    job.model.blocks[0].attn1(torch.randn(1, 5 * 13 * 18, 48))
    assert handle.report().dense_calls == {"called from outside the model": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scope"),
    [
        ("wan", "blocks"),
        pytest.param("wan", "model", marks=pytest.mark.full),
        *(pytest.param("flux", x, marks=pytest.mark.full) for x in ("blocks", "model")),
    ],
)
def test_compiles_without_a_graph_for_each_step_or_layer(name, scope):
    job = getattr(pipelines, name)()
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
    assert graphs == run_compiled()[1]


@pytest.mark.full
@pytest.mark.parametrize("name", ["flux", "hunyuan_video", "qwen_image"])
def test_prompt_lengths_compile_no_more_graphs_than_without_the_patch(name):
    def graphs(patched):
        torch.compiler.reset()
        job, counter = families.build(name)[0], CompileCounterWithBackend("eager")
        job.model.compile_repeated_blocks(fullgraph=True, dynamic=True, backend=counter)
        handle = patched and patch(job.pipe, {"min_tokens": 0, "dense_first_steps": 1})
        for length in (11, 9, 8):
            job(**{key: x[:, :length] for key, x in job.arguments.items() if key.startswith("prompt_")})
        assert not patched or handle.report().sparse_calls == 3 * handle.report().dense_calls["dense_first_steps"]
        return counter.frame_count

    assert graphs(patched=True) == graphs(patched=False)


@pytest.mark.full
def test_inductor_when_patched_after_compiling():
    torch.compiler.reset()
    job, _ = families.build("wan")
    with patch(job.pipe, {"min_tokens": 0, "dense_first_steps": 1}) as handle:
        expected, report = job(), handle.report()
    job.model.compile_repeated_blocks(fullgraph=True)
    job()
    handle = patch(job.pipe, report.config)
    oracle.assert_matches(job(), expected)
    assert handle.report() == report
