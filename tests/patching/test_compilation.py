"""`compile: true`. Graphs are counted on a back end that generates no code."""

import copy
import functools
import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from mindsd_kit import patch, unpatch
from mindsd_kit.models import family_of
from mindsd_kit.patching import upstream
from mindsd_kit.patching.blocks import blocks_of
from tests.support import families, oracle
from tests.support.caching import ALWAYS, REPLAY, STEPS

CONFIG = {"method": "window", "min_tokens": 0, "dense_first_steps": 1, "dense_first_layers": 1, "strict": True}


@pytest.fixture
def graphs(monkeypatch):
    torch.compiler.reset()
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    return counter


def compiled(model):
    return [module for module in model.modules() if upstream.compiled_call(module)]


def shorter_prompt(job, length):
    text = {key: x for key, x in job.arguments.items() if key.startswith(("prompt_", "negative_prompt_embeds"))}
    return {key: x[:, :length] for key, x in text.items()}


@pytest.mark.parametrize(
    ("name", "kinds", "cache"),
    [
        ("wan", 1, REPLAY),
        pytest.param("wan", 1, None, marks=pytest.mark.full),
        pytest.param("wan", 1, ALWAYS, marks=pytest.mark.full),
        pytest.param("flux", 3, REPLAY, marks=pytest.mark.full),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("wan_two_experts", 1, None), ("flux", 3, None), ("cogvideox", 2, None), ("ltx", 1, None)]
        ),
    ],
)
def test_one_graph_for_each_kind_of_block_and_none_after_unpatch(name, kinds, cache, graphs):
    """The first block of a kind may get its tokens with other strides than the rest, and so be a kind of its own."""
    job, _ = families.build(name)
    kinds += name.startswith("wan") and "hidden_states.contiguous()" not in inspect.getsource(type(job.model))
    if cache:
        job.arguments["num_inference_steps"] = STEPS
    plain, short = job(), {} if name == "cogvideox" else shorter_prompt(job, 9)
    with patch(job.pipe, CONFIG, cache=cache) as handle:
        expected, report = [job(), job(**short, num_inference_steps=3)], handle.report()
    handle = patch(job.pipe, CONFIG, cache=cache, compile=True)
    job(num_inference_steps=1)
    assert graphs.frame_count == kinds
    oracle.assert_matches(job(), expected[0])
    oracle.assert_matches(job(**short, num_inference_steps=3), expected[1])
    assert graphs.frame_count == kinds
    assert (handle.report().sparse_calls, handle.report().dense_calls) == (report.sparse_calls, report.dense_calls)
    assert "compiled blocks" in str(handle.report())
    unpatch(job.pipe)
    assert not compiled(job.model)
    assert torch.equal(job(), plain)


@pytest.mark.parametrize("name", ["wan_vace", "hunyuan_video", "cogvideox", "mochi", "sd3", "z_image", "sd"])
def test_every_layer_is_in_one_block(name):
    job, facts = families.build(name)
    with patch(job.pipe, compile=True):
        assert compiled(job.model) == blocks_of(job.model, family_of(job.model))
        assert len(compiled(job.model)) == facts.layers - (name == "sd3")  # whose first block has two layers


def test_the_users_own_compilation_stays():
    job, _ = families.build("wan")
    before, ours, after = job.model.blocks
    before.compile(backend="eager")
    with patch(job.pipe, compile=True):
        assert upstream.compiled_call(ours)
        after.compile(backend="eager")
    assert compiled(job.model) == [before, after]


def test_a_deep_copy_compiles_its_own_blocks(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda call, **_: call)
    job, _ = families.build("wan")
    patch(job.pipe, CONFIG, compile=True)
    duplicate = copy.deepcopy(job)
    duplicate(num_inference_steps=1)
    assert [upstream.compiled_call(block).__self__ for block in duplicate.model.blocks] == list(duplicate.model.blocks)
    unpatch(duplicate.pipe)
    assert (len(compiled(duplicate.model)), len(compiled(job.model))) == (0, 3)
