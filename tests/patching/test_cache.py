"""Both step caches: where they reach, and what they leave alone."""

import contextlib
import copy
import gc
import weakref

import accelerate
import diffusers
import pytest
import torch

from mindsd_kit import MindsdError, SparseAttention, patch, unpatch
from mindsd_kit.cache.nested import tensors_in
from mindsd_kit.cache.residuals import Residuals
from mindsd_kit.models import family_of
from mindsd_kit.patching import block_stack, upstream
from tests.support import families, pipelines
from tests.support.caching import ALWAYS, COMPUTED, REPLAY, STEPS, block_runs, small

QUICK = ("wan_vace", "cogvideox", "flux_2", "flux_3", "z_image")
TRANSFORMERS = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
    for name in families.BUILDERS
    if name not in ("sd", "sdxl", "qwen_image_edit")  # UNets, and a slow twin of qwen_image
]
BOTH = pytest.mark.parametrize("cache", [REPLAY, ALWAYS], ids=["replay", "first_block"])


@pytest.mark.parametrize(
    "name", ["wan", "wan_two_experts", "hunyuan_video", "cogvideox", "ltx", "mochi", "flux", "qwen_image"]
)
def test_the_key_switches_it_on_and_unpatch_switches_it_off(name):
    job, facts = families.build(name)
    before, classes = job(), [type(module) for module in job.model.modules()]
    patch(job.pipe, {"min_tokens": 0, "cache": {"threshold": 0}})
    handle = patch(job.pipe, {"min_tokens": 0, "cache": ALWAYS})
    job()
    experts = 2 if name == "wan_two_experts" else 1
    assert handle.report().sparse_calls == pipelines.STEPS + experts * (facts.layers - 1)
    unpatch(job.pipe)
    assert not job.model.is_cache_enabled
    assert all(type(module) is kind for module, kind in zip(job.model.modules(), classes, strict=True))
    assert torch.equal(job(), before)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_every_family_is_cached(name):
    job, facts = families.build(name)
    for cache, most in ((REPLAY, len(COMPUTED) + 1), (ALWAYS, 2)):
        handle = patch(job.pipe, "dense", cache=cache)
        result = job(num_inference_steps=STEPS)
        report = handle.report()
        if cache is REPLAY:
            assert report.dense_calls == {"method: dense": facts.layers * len(report.computed_steps)}
        assert all(type(x) is torch.Tensor and x.isfinite().all() for x in tensors_in(result))
        assert len(report.computed_steps) * STEPS <= most * len(report.computed_steps + report.cached_steps)
        if name != "skyreels_forcing":  # It steps a copy of the scheduler for each frame.
            assert not [note for note in report.notes if "cache" in note]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_cached_step_of_flux_3_runs_no_block_of_any_list(replaced):
    job, _ = families.build("flux_3")
    handle, runs = patch(job.pipe, "dense", cache=REPLAY, strict=True), []
    if replaced:
        job.model.single_transformer_blocks = torch.nn.ModuleList(job.model.single_transformer_blocks)
    for name, module in job.model.named_modules():
        if name.endswith(".attn"):
            module.register_forward_hook(lambda module, *_: runs.append(module))
    job(num_inference_steps=STEPS)
    assert handle.report().computed_steps == COMPUTED
    assert [runs.count(module) for module in set(runs)] == [len(COMPUTED)] * 4


@pytest.mark.parametrize("name", TRANSFORMERS)
@torch.no_grad()
def test_a_pass_with_its_own_residual_gives_the_same_output(name):
    job, _ = families.build(name)
    model, calls = job.model, []
    hook = model.register_forward_pre_hook(lambda _, *arguments: calls.append(arguments), with_kwargs=True)
    job(num_inference_steps=2)
    hook.remove()
    for after_first in (False, True):
        block_stack.install(block_stack.find(model, family_of(model), after_first))
        computed = block_stack.Cut(model, after_first)
        expected = computed.run(model, *calls[0])
        skipped = block_stack.Cut(model, after_first).skip(computed.found, computed.has_base).run(model, *calls[0])
        torch.testing.assert_close(tensors_in(skipped), tensors_in(expected))
        block_stack.remove(model)


@pytest.mark.parametrize(("name", "threshold"), [("wan", 0.12), ("flux", 0.5)])
def test_first_block_is_diffusers_own(name, threshold):
    job, _ = families.build(name)
    with patch(job.pipe, "dense", cache={"threshold": threshold}) as handle:
        ours = job(num_inference_steps=STEPS)
    assert 1 < len(handle.report().cached_steps) < STEPS - 1
    job.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
    upstream.forget_listed_hooks(job.model)
    torch.testing.assert_close(ours, job(num_inference_steps=STEPS))


@BOTH
def test_the_dense_steps_run(cache):
    job = small()
    handle = patch(job.pipe, min_tokens=0, dense_first_steps=4, dense_last_steps="25%", cache=cache)
    with block_runs(job.pipe) as steps:
        job()
    report = handle.report()
    assert tuple(dict.fromkeys(steps)) == report.computed_steps == (0, 1, 2, 3, 9, 10, 11)
    assert report.cached_steps == (4, 5, 6, 7, 8)
    assert report.sparse_calls + sum(report.dense_calls.values()) == 2 * (3 * 7 + 5 * (cache is ALWAYS))


@pytest.mark.parametrize("method", ["replay", "first_block"])
def test_a_threshold_of_zero_changes_nothing(method):
    job = small()
    expected = job()
    patch(job.pipe, "dense", cache={"method": method, "threshold": 0})
    assert torch.equal(job(), expected)


class OwnLoop(diffusers.WanPipeline):
    @torch.no_grad()
    def __call__(self, latents, prompt_embeds, negative_prompt_embeds, num_inference_steps, guidance_scale, **_):
        self.scheduler.set_timesteps(num_inference_steps)
        for t in self.scheduler.timesteps:
            cond, uncond = (self.transformer(latents, t[None], x)[0] for x in (prompt_embeds, negative_prompt_embeds))
            latents = self.scheduler.step(uncond + guidance_scale * (cond - uncond), t, latents)[0]
        return (latents,)


@BOTH
def test_siblings_copies_and_own_loops_get_the_same(cache):
    job = small()
    original = job.pipe
    patch(original, "dense", cache=cache)
    expected = job()
    for job.pipe in (OwnLoop(**original.components), copy.deepcopy(original)):
        torch.testing.assert_close(job(), expected)


@BOTH
def test_a_controlnets_hints_are_added_once(cache):
    job, _ = families.build("flux")
    controlnet = diffusers.FluxControlNetModel(
        **{key: value for key, value in job.model.config.items() if key[0] != "_" and key != "out_channels"}
    )
    for parameter in controlnet.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    hints = []

    def hold(module, args, output):  # With constant hints and idle blocks, every step has the same residual.
        hints.append(output)
        return hints[0]

    controlnet.register_forward_hook(hold)
    for block in (*job.model.transformer_blocks, *job.model.single_transformer_blocks):
        block.forward = lambda hidden_states, encoder_hidden_states, **_: (encoder_hidden_states, hidden_states)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=4, norm_num_groups=1, shift_factor=0.0)
    job.pipe = diffusers.FluxControlNetPipeline(**{**job.pipe.components, "vae": vae}, controlnet=controlnet)
    size = {key: job.arguments[key] // 8 for key in ("height", "width")}
    job.arguments.update(size, control_image=torch.rand(1, 3, *size.values()), num_inference_steps=STEPS)
    expected = job()
    handle = patch(job.pipe, "dense", cache=cache)
    torch.testing.assert_close(job(), expected)
    assert len(handle.report().cached_steps) >= 6


@BOTH
@pytest.mark.parametrize("offload", ["model", "sequential", "group"])
def test_offload_changes_nothing(cache, offload):
    job = small()
    patch(job.pipe, "dense", cache=cache)
    expected = job()
    if offload == "model":
        job.pipe.enable_model_cpu_offload(device="cpu")
    elif offload == "sequential":
        accelerate.cpu_offload(job.model, torch.device("cpu"))  # The pipeline's method cannot target a CPU.
    else:
        job.model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    assert torch.equal(job(), expected)


@pytest.mark.parametrize(
    ("cache", "how", "graphs"),
    [
        (REPLAY, "blocks", 1),
        pytest.param(ALWAYS, "blocks", 1, marks=pytest.mark.full),
        pytest.param(REPLAY, "in place", 3, marks=pytest.mark.full),  # one is the pre-hook's
        pytest.param(REPLAY, "wrapped", 2, marks=pytest.mark.full),
        pytest.param(ALWAYS, "wrapped", 2, marks=pytest.mark.full),
    ],
)
def test_compiled_models_need_no_graph_for_a_step(cache, how, graphs):
    torch.compiler.reset()
    job, seen = small(), []
    patch(job.pipe, "dense", cache=cache)
    expected = job()
    options = {"fullgraph": True, "backend": lambda graph, _: seen.append(graph) or graph.forward}
    if how == "wrapped":
        job.pipe.transformer = torch.compile(job.model, **options)
    else:
        (job.model.compile_repeated_blocks if how == "blocks" else job.model.compile)(**options)
    for _ in range(2):
        torch.testing.assert_close(job(), expected)
    assert 0 < len(seen) <= graphs


@BOTH
def test_nothing_survives_an_interrupt(cache):
    job = small()
    patch(job.pipe, "dense", cache=cache)
    expected, passes = job(), iter(range(3))  # to the second pass of a cached step

    def interrupt(*_):
        if next(passes, None) is None:
            raise KeyboardInterrupt

    hook = job.model.proj_out.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        job(latents=-job.arguments["latents"])
    hook.remove()
    assert "step" not in vars(job.pipe.scheduler)
    assert torch.equal(job(), expected)


@pytest.mark.parametrize("interrupt", [False, True])
def test_residuals_are_few_and_freed_without_the_collector(monkeypatch, interrupt):
    job, residuals, alive = small(experts=2), [], []
    at_head = block_stack.Cut.at_head

    def watched(cut, state):
        result = at_head(cut, state)
        residuals.extend(map(weakref.ref, cut.found))
        alive.append(sum(each() is not None for each in residuals))
        if interrupt and len(alive) == 22:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(block_stack.Cut, "at_head", watched)
    patch(job.pipe, "dense", cache={"budget": 0.75})
    gc.disable()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            job()
        assert not any(each() is not None for each in residuals)
    finally:
        gc.enable()
    assert max(alive) == 2 * 2 + 1  # two for each branch, and the one being made


@pytest.mark.parametrize("cache", [REPLAY, {"method": "replay", "threshold": 1e6}, ALWAYS])
def test_no_residual_is_left_for_the_vae_to_meet(monkeypatch, cache):
    job, residuals, alive = small(), [], []
    at_head = block_stack.Cut.at_head

    def watched(cut, state):
        result = at_head(cut, state)
        residuals.extend(map(weakref.ref, cut.found))
        return result

    monkeypatch.setattr(block_stack.Cut, "at_head", watched)
    patch(job.pipe, "dense", cache=cache)
    job(callback_on_step_end=lambda *_: alive.append(sum(each() is not None for each in residuals)) or {})
    assert alive[-2] > alive[-1] == 0


def test_a_second_expert_starts_afresh(monkeypatch):
    job, starts = small(experts=2), []
    start = Residuals.__init__
    monkeypatch.setattr(Residuals, "__init__", lambda own, at, *rest: starts.append(at) or start(own, at, *rest))
    handle = patch(job.pipe, "dense", cache=REPLAY)
    job()
    switch = int((job.pipe.scheduler.timesteps >= 800).sum())
    assert starts == [0, 0, switch, switch]
    assert len(handle.report().computed_steps) == STEPS // 2


def test_an_unsupported_pipeline_is_refused_and_keeps_its_patch():
    job, _ = families.build("sd")
    handle = patch(job.pipe, {"min_tokens": 0})
    expected = job()
    with pytest.raises(MindsdError, match="does not support"):
        patch(job.pipe, cache=ALWAYS)
    job(num_inference_steps=2)
    assert torch.equal(job(), expected)
    assert handle.report().sparse_calls
    handle = patch(job.pipe, "turbo", strict=True)
    job()
    assert any("does not support UNet" in note for note in handle.report().notes)


def test_a_cache_of_the_users_is_refused_and_kept():
    job = pipelines.wan(experts=2)
    job.pipe.transformer_2.enable_cache(diffusers.FirstBlockCacheConfig())
    for cache in (ALWAYS, REPLAY):
        with pytest.raises(MindsdError, match="already has a cache"):
            patch(job.pipe, "turbo", cache=cache)
    patch(job.pipe).remove()
    assert (job.pipe.transformer.is_cache_enabled, job.pipe.transformer_2.is_cache_enabled) == (False, True)


@pytest.mark.parametrize("config", ["turbo", {"extends": "turbo", "strict": True}])
def test_a_presets_cache_gives_way_to_the_users(config):
    job, theirs = small(), small()
    handle = patch(job.pipe, config)
    for each in (job, theirs):
        diffusers.apply_first_block_cache(each.model, diffusers.FirstBlockCacheConfig(threshold=0.3))
    assert torch.equal(job(), theirs())
    assert handle.report().cached_steps == ()
    assert any("already has a cache" in note for note in handle.report().notes)


@pytest.mark.parametrize("key", [{"cache": ALWAYS}, {"ulysses": 2}])
def test_sparse_attention_refuses_what_only_a_pipeline_can_do(key):
    with pytest.raises(MindsdError, match="only patch"):
        SparseAttention(key)
