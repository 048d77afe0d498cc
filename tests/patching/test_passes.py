"""Each pass finds its generation, step, branch and grids from the pipeline that is really running."""

import contextlib
import copy
import dataclasses
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

from mindsd_kit import patch, unpatch
from mindsd_kit.errors import BusyError, FallbackError
from mindsd_kit.models import FAMILIES
from mindsd_kit.patching import features, set_aside
from mindsd_kit.patching.context import State
from mindsd_kit.patching.patch_state import PipelineFeature, patch_of
from mindsd_kit.patching.patched_model import Feature
from mindsd_kit.patching.watching import calling
from tests.patching.test_steps import calls
from tests.support import families, pipelines

CONFIG = {"method": "window", "min_tokens": 0, "dense_first_steps": "50%", "dense_last_steps": 1, "strict": True}


@pytest.fixture
def job():
    return families.build("wan")[0]


@pytest.fixture
def passes(monkeypatch):
    seen = []

    class Spy(Feature):
        def begin_pass(self, current):
            seen.append(current._replace(pipeline=None, model=None))

    monkeypatch.setattr("mindsd_kit.patching.installing.FEATURES", [*features.FEATURES, Spy])
    return seen


def sibling(job, **changes):
    pipe = diffusers.WanPipeline.from_pipe(job.pipe, scheduler=pipelines.wan_scheduler())
    return pipelines.Job(pipe, **{**job.arguments, **changes})


def test_a_sibling_follows_its_own_scheduler(job):
    handle = patch(job.pipe, CONFIG)
    sibling(job)(num_inference_steps=6)
    assert calls(handle) == (3, 2, 1)
    assert (handle.report().notes, handle.report().computed_steps) == ((), tuple(range(6)))


def test_a_bare_model_follows_the_pipeline_that_calls_it_even_as_second_expert():
    job, _ = families.build("wan_two_experts")
    handle = patch(job.pipe.transformer_2, CONFIG)
    job(num_inference_steps=6)
    first = int((job.pipe.scheduler.timesteps >= 800).sum())
    assert first > 0
    assert handle.report().computed_steps == tuple(range(first, 6))


def test_a_step_that_was_set_by_hand_holds_for_one_loop_or_call_and_one_thread(job):
    handle, given = patch(job.model, CONFIG), job.arguments
    handle.set_step(1, 9)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (job(), handle.report())).result()[1].computed_steps == (0, 1, 2, 3)
    with torch.no_grad():
        job.model(given["latents"], torch.tensor([900.0]), given["prompt_embeds"])
    job()
    assert handle.report().computed_steps == (0, 1, 2, 3)
    handle.set_step(0, 9)
    job(callback_on_step_end=lambda _, i, *__: (i < 3 and handle.set_step(2 * i + 2, 9)) or {})
    assert handle.report().computed_steps == (0, 2, 4, 6)
    job()
    assert handle.report().computed_steps == (0, 1, 2, 3)


class Denoiser:
    """It has a scheduler as a pipeline does, but its call is one pass."""

    def __init__(self, pipe):
        self.model, self.scheduler = pipe.transformer, pipe.scheduler

    @torch.no_grad()
    def __call__(self, latents, t, text):
        with self.model.cache_context("cond"):
            return self.model(latents, t[None], text).sample


def denoise(job):
    denoiser, latents = Denoiser(job.pipe), job.arguments["latents"]
    denoiser.scheduler.set_timesteps(6)
    for t in denoiser.scheduler.timesteps:
        latents = denoiser.scheduler.step(denoiser(latents, t, job.arguments["prompt_embeds"]), t, latents)[0]
    return latents


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_helper_that_holds_the_scheduler_is_no_pipeline(job, is_bare):
    handle = patch(job.model if is_bare else job.pipe, CONFIG)
    denoise(job)
    assert calls(handle) == (3, 2, 1)


def test_a_deep_copy_is_patched_and_shares_nothing(job):
    plain = job()
    handle = patch(job.pipe, CONFIG)
    copied = copy.deepcopy(job)
    first, report = copied(), handle.report()
    assert report.sparse_calls == 0
    assert torch.equal(job(), first)
    assert not torch.equal(first, plain)
    unpatch(copied.pipe)
    assert torch.equal(copied(), plain)
    assert (type(copied.pipe), copied.model._forward_pre_hooks) == (diffusers.WanPipeline, {})
    assert torch.equal(job(), first)


def test_two_patched_pipelines_on_one_model(job):
    other = sibling(job)
    first, second = patch(job.pipe, CONFIG, sparsity=0.5), patch(other.pipe, CONFIG)
    job(num_inference_steps=6)
    assert calls(first) == calls(second) == (3, 2, 1)
    assert first.report().config == second.config
    assert "a later patch()" in first.report().notes[0]
    second.remove()
    job()
    assert (first.report().sparse_calls, first.report().notes) == (0, ("transformer is no longer patched",))


@pytest.mark.parametrize("kernel", [None, "_native_math"])
def test_two_threads_on_one_model_keep_their_grids_steps_and_reports(job, kernel):
    handle, size = patch(job.pipe, CONFIG), job.arguments
    for processor in job.model.attn_processors.values():
        processor._attention_backend = kernel
    turned = {"height": size["width"], "width": size["height"], "latents": size["latents"].mT.contiguous()}
    jobs = [sibling(job), sibling(job, **turned)]
    alone = [(each(), handle.report()) for each in jobs]
    in_step = threading.Barrier(2, timeout=60)

    def wait(*_):
        in_step.wait()

    job.model.blocks[0].register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda each: (each(), handle.report()), jobs))
    for (latents, report), (expected, expected_report) in zip(together, alone, strict=True):
        assert torch.equal(latents, expected)
        assert report == expected_report


def test_the_main_thread_sees_a_workers_later_generation(job):
    handle = patch(job.pipe, CONFIG)
    job()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(job, num_inference_steps=6).result()
    assert calls(handle) == (3, 2, 1)


@pytest.mark.parametrize("when", ["before the call", "in a callback"])
def test_a_model_that_is_set_later_is_patched_and_unpatched(when):
    job, _ = families.build("wan_two_experts")
    plain, late, job.pipe.transformer_2 = job(), job.pipe.transformer_2, None
    handle = patch(job.pipe, CONFIG)

    def load(pipe, *rest):
        pipe.transformer_2 = late
        return {}

    job(callback_on_step_end=load) if when == "in a callback" else (load(job.pipe), job())
    assert calls(handle) == (2, 1, 1)
    handle.remove()
    assert torch.equal(job(), plain)


def test_a_later_model_that_cannot_be_patched_is_reported(job, monkeypatch, caplog):
    for strict in (False, True):
        with patch(job.pipe, CONFIG, strict=strict) as handle, monkeypatch.context() as change:
            job()
            change.delitem(FAMILIES, "WanTransformer3DModel")
            job.pipe.transformer = pipelines.wan_transformer()
            if strict:
                with pytest.raises(FallbackError, match="transformer was set after patch"):
                    job()
            else:
                job()
                assert handle.report().sparse_calls == 0
                assert "runs unpatched" in handle.report().notes[0]
                assert "runs unpatched" in caplog.text


@pytest.mark.skipif(not hasattr(diffusers, "LTXI2VLongMultiPromptPipeline"), reason="needs a newer diffusers")
def test_windows_are_one_generation_and_each_follows_the_schedule(passes):
    base, _ = families.build("ltx")
    pipe = diffusers.LTXI2VLongMultiPromptPipeline(**base.pipe.components)
    pipe.set_progress_bar_config(disable=True)
    text = base.arguments["prompt_embeds"], base.arguments["prompt_attention_mask"]
    pipe.encode_prompt = lambda **_: (*text, *text)
    handle = patch(pipe, CONFIG, dense_first_steps=1)
    pipe(prompt="x", height=128, width=160, num_frames=161, num_inference_steps=4, output_type="latent")
    assert [(each.window, each.step) for each in passes] == [(w, (i, 3)) for w in range(3) for i in range(3)]
    assert calls(handle, layers=2) == (3, 3, 3)
    assert [span.grid for span in passes[3].spans][:2] == [(10, 4, 5), (3, 4, 5)]
    assert not handle.report().notes


def test_a_subclass_that_denoises_twice_makes_one_generation(job, passes):
    class Twice(diffusers.WanPipeline):
        def __call__(self, **arguments):
            super().__call__(**arguments)
            return super().__call__(**arguments)

    job.pipe.__class__ = Twice
    handle = patch(job.pipe, CONFIG)
    job()
    assert calls(handle) == (4, 2, 2)
    assert {each.window for each in passes} == {0, 1}


def test_branches_have_the_pipelines_names(job, passes):
    patch(job.pipe, CONFIG)
    job(guidance_scale=3.0, negative_prompt_embeds=job.arguments["prompt_embeds"], num_inference_steps=2)
    assert [each.branch for each in passes] == [("cond", 0), ("uncond", 0)] * 2


@torch.no_grad()
def test_an_unnamed_branch_is_known_by_its_prompt_when_another_is_skipped(job, passes):
    handle, (good, bad) = patch(job.model, CONFIG), torch.randn(2, 1, 3, pipelines.WIDTH)
    for step, prompts in enumerate([(bad, good), (good,), (bad, good, good)]):
        handle.set_step(step, 3)
        for prompt in prompts:
            job.model(job.arguments["latents"], torch.tensor([900 - step]), prompt.clone())
    names = [(int(each.branch.name[-1]), each.branch.repeat) for each in passes]
    assert names == [(0, 0), (1, 0), (1, 0), (0, 0), (1, 0), (1, 1)]


@torch.no_grad()
def test_a_users_loop_follows_the_pipelines_scheduler_only_if_that_is_in_use(job):
    def denoise(scheduler):
        scheduler.set_timesteps(4)
        latents = job.arguments["latents"]
        for t in scheduler.timesteps:
            latents = scheduler.step(job.model(latents, t[None], job.arguments["prompt_embeds"])[0], t, latents)[0]

    patch(job.pipe, CONFIG)
    with pytest.raises(FallbackError, match="the step is not known"):
        denoise(pipelines.wan_scheduler())
    handle = patch(job.pipe, CONFIG)
    for _ in range(2):
        denoise(job.pipe.scheduler)
        assert calls(handle) == (2, 1, 1)


def test_a_loop_that_ends_early_says_so(job):
    handle = patch(job.pipe, CONFIG)
    job(callback_on_step_end=lambda pipe, *_: setattr(pipe, "_interrupt", True) or {})
    assert handle.report().notes == ("denoising ended after step 1 of 4, short of dense_last_steps",)


class Kept(State):
    tensor = None

    def release(self):
        self.tensor = None


@pytest.mark.parametrize("is_sibling", [False, True])
def test_an_interrupted_generation_frees_its_memory(job, passes, is_sibling):
    def interrupt(*_):
        passes[-1].generation.state(Kept).tensor = torch.ones(1)
        raise KeyboardInterrupt

    handle, called = patch(job.pipe, CONFIG), sibling(job) if is_sibling else job
    with pytest.raises(KeyboardInterrupt):
        called(callback_on_step_end=interrupt)
    if is_sibling:  # An unpatched pipeline does not say when its call ends.
        called()
        assert calls(handle) == (2, 1, 1)
    assert passes[0].generation.has_ended
    assert passes[0].generation.state(Kept).tensor is None


def test_the_look_up_of_a_sibling_leaves_its_frame_alone(job):
    def look(pipe, *_):
        names.update(inspect.currentframe().f_back.f_locals)
        return {}

    names = set()
    sibling(job)(callback_on_step_end=look)
    plain, names = names, set()
    patch(job.pipe, CONFIG)
    sibling(job)(callback_on_step_end=look)
    assert names == plain


@pytest.mark.parametrize("from_thread", [False, True])
def test_a_second_call_on_a_pipeline_in_use_is_refused_and_harms_nothing(job, from_thread):
    def call_again(pipe, step, *_):
        if step == 1:
            with ThreadPoolExecutor(1) as pool, pytest.raises(BusyError, match="this WanPipeline is in use"):
                pool.submit(job).result() if from_thread else job()
        return {}

    handle = patch(job.pipe, CONFIG)
    expected, report = job(), handle.report()
    assert torch.equal(job(callback_on_step_end=call_again), expected)
    assert handle.report().computed_steps == report.computed_steps
    assert torch.equal(job(), expected)


def test_a_pipeline_feature_spans_each_call_and_a_failed_one_changes_nothing(job, monkeypatch):
    events = []

    class Logged(PipelineFeature):
        def install(self, pipeline):
            events.append(("install", self.config.sparsity))
            if self.config.sparsity == 0.25:
                raise MemoryError

        def remove(self, pipeline):
            events.append(("remove", self.config.sparsity))

        @contextlib.contextmanager
        def during(self, generation, pipeline):
            yield
            events.append(generation.engine.step)

        def report(self, generation, report):
            return dataclasses.replace(report, notes=("logged",))

    monkeypatch.setattr("mindsd_kit.patching.api.PIPELINE_FEATURES", [Logged])
    handle, other = patch(job.pipe, CONFIG, sparsity=0.5), sibling(job)
    expected = job()
    with pytest.raises(MemoryError):
        patch(job.pipe, CONFIG, sparsity=0.25)
    assert events[1:] == [(3, 4), ("remove", 0.5), ("install", 0.25), ("remove", 0.25), ("install", 0.5)]
    with calling(other.pipe, patch_of(job.pipe)):
        assert torch.equal(other(), expected)
    handle.remove()
    assert (events[-2:], handle.report().notes) == ([(3, 4), ("remove", 0.5)], ("logged",))


def test_a_dropped_model_is_freed_without_the_garbage_collector():
    job, _ = families.build("sd3")  # Wan's `cache_context` makes a cycle of its own.
    handle, model = patch(job.pipe, CONFIG), weakref.ref(job.model)
    job()
    gc.collect()
    gc.disable()
    try:
        del job
        assert model() is None
    finally:
        gc.enable()
    assert calls(handle) == (2, 1, 1)


def test_a_feature_that_fails_on_the_second_model_undoes_all(monkeypatch):
    class Failing(Feature):
        @classmethod
        def wanted(cls, config):
            return config.sparsity == 0.25

        def install(self, model):
            vars(model)["half_done"] = True
            if self.patched.name == "transformer_2":
                raise MemoryError

        def remove(self, model):
            del model.half_done

    monkeypatch.setattr("mindsd_kit.patching.installing.FEATURES", [*features.FEATURES, Failing])
    job, _ = families.build("wan_two_experts")
    handle = patch(job.pipe, CONFIG)
    expected, report = job(), handle.report()
    with pytest.raises(MemoryError):
        patch(job.pipe, CONFIG, sparsity=0.25)
    assert not hasattr(job.pipe.transformer, "half_done")
    assert not hasattr(job.pipe.transformer_2, "half_done")
    job(num_inference_steps=2)
    assert torch.equal(job(), expected)
    assert handle.report() == report


def test_a_patch_that_is_set_aside_comes_back_with_its_report(job):
    plain, handle = job(), patch(job.pipe, CONFIG)
    expected, report = job(), handle.report()
    with set_aside(job.pipe):
        assert torch.equal(job(), plain)
        patch(job.pipe, sparsity=0.1)
    assert handle.report() == report
    assert torch.equal(job(), expected)
    handle.remove()
    assert torch.equal(job(), plain)


def test_gradient_checkpointing_repeats_a_sparse_call_on_another_thread(job):
    def gradient():
        loss = job.model(job.arguments["latents"], torch.tensor([500.0]), job.arguments["prompt_embeds"])[0].sum()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.autograd.grad, loss, job.model.blocks[0].attn1.to_k.weight).result()[0]

    patch(job.model, {"method": "window", "min_tokens": 0, "strict": True})
    expected = gradient()
    job.model.enable_gradient_checkpointing()
    assert torch.equal(gradient(), expected)
