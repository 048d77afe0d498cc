"""`place`, with diffusers' own offload code running against a model of a GPU."""

import functools
import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from mindsd_kit import MindsdError, patch, place, quantize
from mindsd_kit.loading.memory import planner, upstream, weights
from tests.support import families, pipelines
from tests.support.placed import BLOCKS, MB, SIZE, heavy_wan, lora_weights, run

RESIDENT, IN_TURN, STREAMED = 100 * MB, 36 * MB, 20 * MB
EXPERTS = ("transformer", "transformer_2")


@functools.cache
def expected():
    return run(heavy_wan())


def placements(plan):
    return {name: part["placement"] for name, part in plan.to_dict()["components"].items()}


@pytest.mark.parametrize(
    ("memory", "encoder", "experts"),
    [(RESIDENT, "resident", "resident"), (IN_TURN, "resident", "in turn"), (STREAMED, "in turn", "streamed")],
)
def test_each_placement_gives_the_same_frames_within_its_memory(gpu, memory, encoder, experts):
    pipe, wanted = heavy_wan(), expected()
    with gpu:
        plan = place(pipe, memory=memory, **SIZE)
        results = [run(pipe), run(pipe)]
    assert all(torch.equal(result, wanted) for result in results)
    assert placements(plan) == {"vae": "resident", "text_encoder": encoder} | dict.fromkeys(EXPERTS, experts)
    assert gpu.peak["device"] < plan.device_bytes <= memory
    assert gpu.downloaded == 0
    assert any(map(upstream.accelerate_hook, pipe.transformer.modules())) == (memory != RESIDENT)


def test_a_block_is_on_its_way_before_it_is_called(gpu, monkeypatch):
    monkeypatch.setattr(planner, "_TOKENS_THAT_HIDE_PINNING", 0)
    pipe, on_device = heavy_wan(experts=1), []

    def watch(block, *args, **kwargs):
        on_device.append(gpu.holds(block.scale_shift_table))
        return block(*args, **kwargs)

    with gpu:
        plan = place(pipe, memory=12.5 * MB, **SIZE)
        watched = [functools.partial(watch, block) for block in pipe.transformer.blocks]
        monkeypatch.setitem(vars(pipe.transformer), "blocks", watched)
        run(pipe)
    assert placements(plan)["text_encoder"] == "streamed"
    assert len(plan.places["transformer"].streamed) == BLOCKS
    assert on_device == [True] * 3 * BLOCKS
    assert gpu.peak["pinned"] < 3 * MB  # one block at a time
    assert gpu.held["pinned"] == 0


@pytest.mark.parametrize(
    "memory", [STREAMED, *(pytest.param(each, marks=pytest.mark.full) for each in (IN_TURN, "cpu"))]
)
def test_loras_can_be_switched_and_fused(gpu, memory):
    def results(pipe):
        found = [run(pipe, output_type="latent")]  # The second expert is still on the device after this.
        for seed in (0, 1):
            pipe.unload_lora_weights()
            pipe.load_lora_weights(lora_weights(pipe.transformer, seed), load_into_transformer_2=bool(seed))
            found.append(run(pipe, output_type="latent"))
        pipe.transformer_2.fuse_lora()
        pipe.transformer_2.unload_lora()
        return [*found, run(pipe), run(pipe)]

    wanted, pipe = results(heavy_wan()), heavy_wan()
    if memory == "cpu":
        assert place(pipe, "cpu", 30 * MB, **SIZE).disk_bytes > 30 * MB
        found = results(pipe)
    else:
        with gpu:
            place(pipe, memory=memory, **SIZE)
            # peft would put each adapter on the device of its layer's weight, which this model cannot show.
            gpu.is_strict = False
            found = results(pipe)
    assert all(map(torch.equal, found, wanted))
    assert not torch.equal(wanted[0], wanted[2])


@pytest.mark.parametrize("cache", [{"method": "first_block", "threshold": 10}, {"method": "replay", "budget": 0.5}])
def test_with_sparse_attention_a_cache_and_8_bit_weights(gpu, cache):
    config = {"method": "window", "min_tokens": 0, "cache": cache}
    call = {"num_inference_steps": 10, "output_type": "latent"}
    plain, pipe = heavy_wan(experts=1), heavy_wan(experts=1)
    for each in (plain, pipe):
        quantize(each, "int8")
    with patch(plain, config) as handle:
        wanted, report = run(plain, **call), handle.report()
    with gpu:
        plan = place(pipe, memory=9 * MB, **SIZE)
        with patch(pipe, config) as handle:
            assert torch.equal(run(pipe, **call), wanted)
            assert handle.report().sparse_calls == report.sparse_calls > 0
        streamed = [pipe.transformer.get_submodule(name) for name in plan.places["transformer"].streamed]
        assert streamed
        assert not any(gpu.holds(x) for block in streamed for x in weights.tensors_of(block))


@pytest.mark.slow
def test_streamed_blocks_need_no_more_graphs_than_resident_ones(monkeypatch):
    counter, pipe, graphs = CompileCounter(), heavy_wan(), []
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True))
    for memory, placement in ((None, "resident"), (30 * MB, "streamed")):
        torch.compiler.reset()
        counter.clear()
        assert placements(place(pipe, "cpu", memory, **SIZE))["transformer"] == placement
        with patch(pipe, {"method": "dense", "compile": True}):
            assert torch.equal(run(pipe), expected())
        graphs.append(counter.frame_count)
    assert graphs[1] == graphs[0] > 0
    if torch.__version__ >= "2.13":  # torch 2.9 compiles again once a block's input is no longer a view.
        assert graphs == [1, 1]


def test_an_interrupted_pass_and_a_new_plan_leave_nothing_behind(gpu):
    pipe, wanted = heavy_wan(), expected()

    def interrupt(weight):
        if weight is pipe.transformer.blocks[3].attn2.to_q.weight:
            raise KeyboardInterrupt

    with gpu:
        place(pipe, memory=RESIDENT, **SIZE)
        place(pipe, memory=STREAMED, **SIZE)
        assert gpu.held["device"] < MB
        gpu.before_use = interrupt
        with pytest.raises(KeyboardInterrupt):
            run(pipe)
        gpu.before_use = lambda _: None
        assert torch.equal(run(pipe), wanted)
        assert place(pipe, memory=RESIDENT, **SIZE).is_resident
        assert torch.equal(run(pipe), wanted)
    assert type(pipe.transformer.blocks[0]).__call__ is torch.nn.Module.__call__


@pytest.mark.full
@pytest.mark.parametrize("name", families.BUILDERS)
def test_every_family_runs_with_all_its_blocks_streamed(gpu, monkeypatch, name):
    job, _ = families.build(name)
    torch.manual_seed(0)  # Some sample their VAE without the generator.
    wanted = job()
    monkeypatch.setattr("mindsd_kit.loading.memory.plan._IN_TRANSIT", 0)
    monkeypatch.setattr("mindsd_kit.loading.memory.placer.checked_plan", lambda planner, size: planner.plan(size))
    with gpu:
        plan = place(job.pipe, memory=1000, height=64, width=64)
        torch.manual_seed(0)
        assert torch.equal(job(), wanted)
    assert "streamed" in placements(plan).values()


def test_a_model_that_bitsandbytes_loaded_onto_the_device_stays_and_the_rest_is_placed(gpu):
    pipe = heavy_wan(experts=1)
    pipe.transformer.register_to_config(quantization_config={"load_in_4bit": True})
    with gpu:
        pipe.transformer.to(torch.device("cuda", 0))
        assert placements(place(pipe, **SIZE))["transformer"] == "resident"
        assert all(gpu.holds(x) for x in (*pipe.vae.parameters(), *pipe.text_encoder.parameters()))


@pytest.mark.parametrize(
    "offload",
    [
        lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
        lambda pipe: pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1),
        lambda pipe: pipe.transformer.to("meta"),
    ],
)
def test_a_pipeline_that_the_user_has_placed_is_left_alone(offload, caplog):
    pipe = pipelines.complete_wan()
    offload(pipe)
    before = [dict(vars(module)) for module in pipe.transformer.modules()]
    with caplog.at_level(logging.WARNING):
        assert place(pipe, memory="1MB") is None
    assert [vars(module).keys() for module in pipe.transformer.modules()] == [each.keys() for each in before]
    assert "left as it is" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": "24"}, "memory '24' is not an amount"),
        ({"memory": 24}, "with its unit"),
        ({"memory": float("nan")}, "must be from"),
        ({"memory": True}, "must be text"),
        ({"device": "tpu"}, "not available"),
        ({"device": 0}, "must be a name"),
        ({"hieght": 720}, "did you mean 'height'"),
        ({"height": "720"}, "whole number"),
        ({"frames": 0}, "num_frames=0 must be from 1"),
        ({"memory": "20kB", **SIZE}, "48×32, 5 frames does not fit in .*give it .* MB of memory"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(arguments, message):
    pipe = pipelines.complete_wan()
    with pytest.raises(MindsdError, match=message):
        place(pipe, **arguments)
    assert upstream.accelerate_hook(pipe.transformer) is None
    assert not pipe.vae.use_tiling
