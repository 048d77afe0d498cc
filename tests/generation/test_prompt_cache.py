import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from mindsd_kit import Session
from mindsd_kit.generation import prompt_cache, upstream
from mindsd_kit.generation.batch import runner
from mindsd_kit.generation.batch.folder import BatchFolder
from mindsd_kit.generation.request import Request
from mindsd_kit.loading.spec import ModelSpec
from tests.support import families, pipelines

SMALL = {"steps": 1, "height": 16, "width": 16}


def counted(model):
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def afresh(build, prompt, **settings):
    return Session(build(), "dense").generate(prompt, **SMALL, **settings).frames


def test_the_methods_that_take_one_prompt_are_found():
    assert upstream.prompt_methods(pipelines.complete_wan()) == ["_get_t5_prompt_embeds", "encode_prompt"]


def test_the_negative_prompt_is_encoded_once_and_no_result_changes():
    pipe, settings = pipelines.complete_wan(), {"negative_prompt": "dog", "frames": 1}
    session, calls, seen = Session(pipe, "dense"), counted(pipe.text_encoder), []
    for prompt, more in (("a cat", {}), ("a", {}), ("a cat", {"seed": 1}), ("a cat", {"max_sequence_length": 2})):
        frames = session.generate(prompt, **SMALL, **settings, **more).frames
        seen.append(len(calls))
        assert np.array_equal(frames, afresh(pipelines.complete_wan, prompt, **settings, **more))
    assert seen == [2, 3, 3, 5]
    assert not vars(pipe).keys() & set(upstream.prompt_methods(pipe))


def test_the_least_recently_used_go_when_it_is_full(monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_BYTES", 2 * 512 * pipelines.WIDTH * 4)  # two of Wan's prompts
    pipe = pipelines.complete_wan()
    session, calls, seen = Session(pipe, "dense"), counted(pipe.text_encoder), []
    for prompt in ("a", "cat", "a"):
        session.generate(prompt, negative_prompt="dog", **SMALL, frames=1)
        seen.append(len(calls))
    assert seen == [2, 3, 4]
    assert session._prompts.nbytes == prompt_cache.MAX_BYTES


def test_only_a_lora_that_touches_the_text_encoder_drops_them(tmp_path):
    def save(name, *layers):
        shapes = {f"{layer}.lora_A.weight": (2, width) for layer, width in layers}
        shapes |= {f"{layer}.lora_B.weight": (width, 2) for layer, width in layers}
        save_file({key: torch.randn(shape) for key, shape in shapes.items()}, tmp_path / name)
        return tmp_path / name

    denoiser = ("transformer.transformer_blocks.0.attn.to_v", 48)
    style = save("style", denoiser)
    words = [save(name, denoiser, ("text_encoder.text_model.encoder.layers.0.self_attn.v_proj", 32)) for name in "ab"]
    pipe = pipelines.complete_flux()
    session, calls, seen = Session(pipe, "dense"), counted(pipe.text_encoder), []
    halved = {"joint_attention_kwargs": {"scale": 0.5}}
    for lora, more in ([], {}), (style, {}), (words[0], {}), (words[0], halved), (words[1], {}), ([], {}):
        frames = session.generate("a cat", **SMALL, lora=lora, **more).frames
        seen.append(len(calls))
        assert np.array_equal(frames, afresh(pipelines.complete_flux, "a cat", lora=lora, **more))
    assert seen == [1, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("is_offloaded", "expected"), [(True, "tttdddddd"), (False, "ttddtdddd")])
def test_a_batch_that_would_swap_the_text_encoder_encodes_ahead(tmp_path, monkeypatch, is_offloaded, expected):
    pipe, order = pipelines.complete_wan(), []
    if is_offloaded:
        pipe.enable_model_cpu_offload(device="cpu")
    pipe.text_encoder.register_forward_pre_hook(lambda *_: order.append("t"))
    pipe.transformer.register_forward_pre_hook(lambda *_: order.append("d"))
    requests = [Request(prompt=text, seed=seed, frames=1, **SMALL) for seed, text in enumerate(["a", "cat", "a"])]
    monkeypatch.setattr("mindsd_kit.loading.factories.build", lambda _: pipe)
    session = Session(ModelSpec(pipeline="my:build"), "dense")
    folder = BatchFolder(tmp_path / "out", resume=False, overwrite=False)
    records, _ = runner.run(session, runner.rows_of(session, requests, "dense", folder), folder)
    assert "".join(order) == expected
    alone = afresh(pipelines.complete_wan, "cat", seed=1, frames=1)
    assert np.array_equal(Image.open(tmp_path / "out" / records[1]["output"]), alone[0])


def test_encoding_ahead_stops_before_vace_encodes_its_video(monkeypatch):
    parts, model = pipelines.complete_wan().components, families.build("wan_vace")[0].model
    parts = {name: parts[name] for name in ("tokenizer", "text_encoder", "vae", "scheduler")}
    pipe = diffusers.WanVACEPipeline(**parts, transformer=model)
    pipe.enable_model_cpu_offload(device="cpu")
    encoded = []
    monkeypatch.setattr(pipe.vae, "encode", encoded.append)
    requests = [Request(prompt=text, frames=1, **SMALL) for text in ("a", "cat")]
    assert (Session(pipe, "dense").encode_ahead(requests), encoded) == (2, [])
