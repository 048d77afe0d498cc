import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from mindsd_kit import MindsdError, compare, load_config, patch, tune
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.evaluate.tune.calls import in_order_of_use
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.loading.identity import digest
from tests.support import pipelines
from tests.support.demo_clips import SMALL, SPARSE, count_work_as_time, demo

CALLS = [{"prompt": prompt, **SMALL} for prompt in ("a red circle moving left", "a blue square moving up")]
REQUEST = {"psnr": 15, "budget": 8, "config": SPARSE}


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    count_work_as_time(monkeypatch)


@pytest.fixture
def generations(monkeypatch):
    made, generate = [], Runner.generate
    monkeypatch.setattr(Runner, "generate", lambda runner, call: made.append(call) or generate(runner, call))
    return made


def interrupt_after(count):
    def progress(line):
        if line.startswith(f"[{count}/"):
            raise KeyboardInterrupt

    return progress


@pytest.fixture
def state(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tune(demo(), CALLS, **REQUEST, state=tmp_path / "state", progress=interrupt_after(2))
    return tmp_path / "state"


def test_the_saved_config_does_what_the_result_says(tmp_path, generations):
    pipe, lines = demo(), []
    base = {**SPARSE, "backend": "reference", "rules": [{"layers": "3", "max_error": None}]}
    result = tune(pipe, CALLS, **{**REQUEST, "config": base}, progress=lines.append)
    assert result.met
    assert len(generations) == result.generations == sum(line.startswith("[") for line in lines) <= 8
    result.save(tmp_path / "my.yaml")
    assert load_config(tmp_path / "my.yaml") == result.config
    assert (result.config.backend, result.config.rules) == ("reference", load_config(base).rules)
    again = [compare(pipe, tmp_path / "my.yaml", **call) for call in CALLS]
    assert [result.psnr, result.check_psnr] == [each.psnr for each in again]
    assert min(result.psnr, result.check_psnr) >= 15
    assert "the fastest that reached" in result.reasons[0]
    assert all(result.reasons[0] in text for text in (str(result), (tmp_path / "my.yaml").read_text(encoding="utf-8")))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["config"] == result.config.to_dict()

    prompt = "x\nsparsity: 0\r\u2028backend: npu\x85\x00\ud800" + "y" * 10**6
    replace(result, _calls=({"prompt": prompt},) * 2).save(tmp_path / "odd.yaml")
    assert load_config(tmp_path / "odd.yaml") == result.config


@pytest.mark.full
def test_resuming_repeats_nothing_and_ends_the_same(state, generations):
    generations.clear()
    resumed = tune(demo(), CALLS, **REQUEST, state=state)
    assert len(generations) == resumed.generations - 2
    assert resumed == tune(demo(), CALLS, **REQUEST)


@pytest.mark.full
def test_a_new_target_reuses_the_measurements_and_a_lost_dense_result_is_made_again(state):
    [reference] = state.glob("*.npy")
    reference.write_bytes(reference.read_bytes()[:500])
    lines, request = [], {**REQUEST, "psnr": 18}
    assert tune(demo(), CALLS, **request, state=state, progress=lines.append) == tune(demo(), CALLS, **request)
    assert "The target was 15 dB" in lines[2]
    assert sum("from the earlier run" in line for line in lines) == 2


def on_other_threads(monkeypatch):
    environment = Runner.environment
    monkeypatch.setattr(Runner, "environment", lambda runner: {**environment(runner), "threads": 999})


@pytest.mark.full
def test_on_other_threads_what_failed_is_kept_and_the_rest_is_timed_again(tmp_path, generations, monkeypatch):
    request = {**REQUEST, "psnr": 30, "state": tmp_path / "state"}
    before = tune(demo(), CALLS, **request)
    failed = sum(trial["psnr"] < 30 for trial in before.to_dict()["trials"])
    index = tmp_path / "state/state.json"
    index.write_text(re.sub(r'"seconds": [\d.]+', '"seconds": 777', index.read_text()))
    on_other_threads(monkeypatch)
    generations.clear()
    after = tune(demo(), CALLS, **request)
    assert (after.met, after.config, after.speed_up) == (True, before.config, before.speed_up)
    assert 0 < failed <= after.generations - len(generations)
    assert 777 not in [trial[key] for trial in after.to_dict()["trials"] for key in ("seconds", "dense_seconds")]


@pytest.mark.full
def test_other_libraries_may_describe_the_model_differently_but_not_change_it(state, monkeypatch):
    on_other_threads(monkeypatch)
    saved, retrained, upgraded = (state / "state.json").read_text(), demo(), demo()
    retrained.transformer.proj_out.weight.data *= -1
    with pytest.raises(MindsdError, match="the model changed"):
        tune(retrained, CALLS, **REQUEST, state=state)
    assert (state / "state.json").read_text() == saved
    upgraded.scheduler.register_to_config(a_new_setting=False)
    assert tune(upgraded, CALLS, **REQUEST, state=state).met


def test_a_state_of_something_else_is_refused_and_kept(state):
    saved = (state / "state.json").read_text()

    def refused(message, pipe=None, calls=CALLS, **changes):
        with pytest.raises(MindsdError, match=f"{message}.*delete the folder"):
            tune(pipe or demo(), calls, **{**REQUEST, **changes}, state=state)

    retrained, shifted = demo(), demo()
    retrained.transformer.blocks[2].attn1.to_k.weight.data *= 1.01
    shifted.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0)
    refused("the model changed", retrained)
    refused("the model changed", shifted)
    refused("the prompts or their settings changed", calls=[CALLS[0], {**CALLS[1], "seed": 1}])
    refused("the config changed", config={**SPARSE, "method": "window"})
    assert (state / "state.json").read_text() == saved
    for text, message in (
        (saved.replace('"version": 1', '"version": 2'), "version 2"),
        (saved[:-9], "damaged"),
        (saved.replace('"seconds": ', '"seconds": -'), "damaged"),
        ("[]", "damaged"),
        (saved.replace(" None", " (1,"), "damaged"),
    ):
        (state / "state.json").write_text(text)
        refused(message)


def test_an_interrupted_search_gives_back_the_users_patch():
    pipe = demo()
    handle = patch(pipe, SPARSE, cache={"threshold": 0.5})
    before = pipe(**SMALL, generator=torch.Generator().manual_seed(0)).frames
    with pytest.raises(KeyboardInterrupt):
        tune(pipe, CALLS, **REQUEST, progress=interrupt_after(3))
    assert np.array_equal(pipe(**SMALL, generator=torch.Generator().manual_seed(0)).frames, before)
    handle.remove()
    assert not pipe.transformer.is_cache_enabled


def test_an_image_pipeline_with_no_cache_and_too_few_tokens_is_answered_at_once(tmp_path):
    pipe = pipelines.complete_flux(diffusers.FluxImg2ImgPipeline)
    call = {"prompt": "a cat", "image": Image.new("RGB", (16, 16)), "height": 16, "width": 16, "max_sequence_length": 8}
    result = tune(pipe, [{**call, "num_inference_steps": 4}], config={"min_tokens": 10**6})
    assert (result.outcome, result.generations, result.speed_up, result.config.method) == (
        "not_faster",
        0,
        None,
        "dense",
    )
    assert "min_tokens" in str(result)
    assert "the cache was not searched" in str(result)
    result.save(tmp_path / "dense.yaml")
    assert load_config(tmp_path / "dense.yaml") == result.config


def test_the_budget_of_the_cache_is_searched_and_saved(tmp_path):
    call = {**SMALL, "num_frames": 2, "num_inference_steps": 12}
    result = tune(demo(), [call], 10, budget=8, config={"min_tokens": 10**6})
    assert (result.config.method, result.config.cache.method) == ("dense", "replay")
    assert result.config.cache.budget <= 0.5
    assert result.speed_up >= 2
    result.save(tmp_path / "my.yaml")
    assert load_config(tmp_path / "my.yaml") == result.config


def test_a_lower_target_is_not_advised_when_nothing_was_skipped():
    result = tune(demo(), [{**SMALL, "num_inference_steps": 1}], budget=8, config={"min_tokens": 10**6, "cache": {}})
    assert (result.outcome, result.generations > 0) == ("not_faster", True)
    assert "no config skipped anything" in str(result)


@pytest.mark.parametrize("given", [1, 2, 3, 12])
def test_no_call_is_used_twice_and_some_prompt_is_held_out(given):
    calls = [PipelineCall({"prompt": str(n), "latents": torch.zeros(1)}, 0) for n in range(given)]
    used = list(itertools.islice(in_order_of_use(calls, 3), 20))
    assert len({(call.arguments["prompt"], call.seed) for call in used}) == 20
    assert all(("latents" in call.arguments) == (call.seed == 0) for call in used)
    assert given == 1 or used[3].arguments["prompt"] not in [call.arguments["prompt"] for call in used[:3]]


def test_digests_follow_contents():
    def values():
        generators = [torch.Generator().manual_seed(seed) for seed in (0, 1)]
        tensors = [torch.ones(2, 3), torch.ones(3, 2), torch.ones(2, 3, dtype=torch.bfloat16), torch.tensor(1)]
        images = [Image.new("RGB", (2, 2), colour) for colour in ("red", "blue")]
        return [*generators, *tensors, *images, ["a", "b"], ["ab"], {"a": 1}, {"a": 2}, lambda: None]

    first, second = values(), values()
    assert list(map(digest, first)) == list(map(digest, second))
    assert len(set(map(digest, first))) == len(first)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"calls": "a red circle"}, "must be a list"),
        ({"calls": []}, "empty"),
        ({"calls": [CALLS[0], 3]}, r"calls\[1\]=3"),
        ({"calls": [CALLS[0], {"promt": "x"}]}, r"calls\[1\].*did you mean 'prompt'"),
        ({"calls": [CALLS[0], "a red giraffe"]}, "giraffe"),
        ({"psnr": float("nan")}, "psnr nan"),
        ({"psnr": "30"}, "psnr '30'"),
        ({"budget": 7}, "budget 7 .* from 8 to 200"),
        ({"config": {"method": "dense"}}, "nothing to tune"),
        ({"progress": True}, "such as print"),
        ({"state": Path(__file__).parent}, "holds other files"),
        ({"state": __file__}, "cannot be used"),
    ],
)
def test_bad_input_is_refused_before_any_generation(changes, message, generations):
    with pytest.raises(MindsdError, match=message):
        tune(demo(), **{"calls": CALLS, **REQUEST, **changes})
    assert not generations


@pytest.mark.full
def test_the_manuals_samples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real = demo()
    pipe = type(
        "Pipe", (), {"components": real.components, "__call__": lambda _, prompt, **rest: real(**SMALL, **rest)}
    )()
    pipe.scheduler = real.scheduler
    page = (Path(__file__).parents[2] / "docs/quality.md").read_text(encoding="utf-8")
    monkeypatch.setattr("mindsd_kit.kernels.attention.cpu.MIN_ADAPTIVE_TOKENS", 0)
    variables = {"pipe": pipe}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page, re.S)), variables)
    assert variables["result"].report.sparse_calls > 0
    assert variables["tuned"].generations > 0
    assert {"compare.html", "my.state"} <= {path.name for path in tmp_path.iterdir()}
