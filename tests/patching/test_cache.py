"""Both step caches: where they reach, and what they leave alone."""

import copy
import weakref

import accelerate
import diffusers
import pytest
import torch

from mindsd_kit import MindsdError, SparseAttention, patch, unpatch
from mindsd_kit.cache.tensors import tensors_in
from mindsd_kit.models import family_of
from mindsd_kit.patching import block_stack, upstream
from tests.support import families, pipelines
from tests.support.caching import ALWAYS, COMPUTED, REPLAY, STEPS, block_runs, flux_with_controlnet, small

QUICK = ("cogvideox", "flux_3", "z_image")
TRANSFORMERS = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
    for name in families.BUILDERS
    if name not in ("sd", "sdxl", "qwen_image_edit")  # UNets, and a slow duplicate of qwen_image
]
BOTH = pytest.mark.parametrize("cache", [REPLAY, ALWAYS], ids=["replay", "first_block"])


@pytest.mark.parametrize("name", ["wan_two_experts", "flux"])
def test_the_key_switches_it_on_and_unpatch_switches_it_off(name):
    job, facts = families.build(name)
    before, classes = job(), [type(module) for module in job.model.modules()]
    patch(job.pipe, {"min_tokens": 0, "cache": {"threshold": 0}})
    handle = patch(job.pipe, {"min_tokens": 0, "cache": ALWAYS})
    job()
    experts = 2 if name == "wan_two_experts" else 1
    assert handle.report().sparse_calls == pipelines.STEPS + (experts + 1) * (facts.layers - 1)
    unpatch(job.pipe)
    assert not job.model.is_cache_enabled
    assert all(type(module) is kind for module, kind in zip(job.model.modules(), classes, strict=True))
    assert torch.equal(job(), before)


@pytest.mark.parametrize("name", [*TRANSFORMERS, "sd", pytest.param("sdxl", marks=pytest.mark.full)])
def test_every_family_is_cached(name):
    job, facts = families.build(name)
    for cache, most in ((REPLAY, len(COMPUTED) + 1), (ALWAYS, 3))[: 1 if name in ("sd", "sdxl") else 2]:
        handle = patch(job.pipe, "dense", cache=cache)
        result = job(num_inference_steps=STEPS)
        report = handle.report()
        if cache is REPLAY:
            assert report.dense_calls == {"method: dense": facts.layers * len(report.computed_steps)}
        assert all(type(x) is torch.Tensor and x.isfinite().all() for x in tensors_in(result))
        assert len(report.computed_steps) * STEPS <= most * len(report.computed_steps + report.cached_steps)
        if name != "skyreels_forcing":  # It steps a copy of the scheduler for each frame.
            assert not [note for note in report.notes if "cache" in note or "changed" in note]


@pytest.mark.parametrize("name", TRANSFORMERS)
@torch.no_grad()
def test_a_pass_with_its_own_residual_gives_the_same_output(name):
    job, _ = families.build(name)
    model, calls = job.model, []
    hook = model.register_forward_pre_hook(lambda _, *arguments: calls.append(arguments), with_kwargs=True)
    job(num_inference_steps=2)
    hook.remove()
    block_stack.install(block_stack.find(model, family_of(model)))
    computed = block_stack.Cut()
    expected = computed.run(model, *calls[0])
    skipped = block_stack.Cut().skip(computed.found, computed.has_base).run(model, *calls[0])
    torch.testing.assert_close(tensors_in(skipped), tensors_in(expected))


@pytest.mark.parametrize(("name", "threshold"), [("wan", 0.12), ("flux", 0.5)])
def test_first_block_is_diffusers_own_until_the_last_step(name, threshold):
    job, _ = families.build(name)

    def generate():
        seen = []
        job(num_inference_steps=STEPS, callback_on_step_end=lambda *state: seen.append(state[-1]["latents"]) or {})
        return seen[-2]

    with patch(job.pipe, "dense", cache={"threshold": threshold}) as handle:
        ours = generate()
    assert 1 < len(handle.report().cached_steps) < STEPS - 2
    assert handle.report().computed_steps[-1] == STEPS - 1
    job.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
    upstream.forget_listed_hooks(job.model)
    torch.testing.assert_close(ours, generate())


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


def test_first_block_adds_a_controlnets_hints_once():
    job = flux_with_controlnet()
    hints = []

    def hold(module, args, output):  # With constant hints and idle blocks, every step has the same residual.
        hints.append(output)
        return hints[0]

    job.pipe.controlnet.register_forward_hook(hold)
    for block in (*job.model.transformer_blocks, *job.model.single_transformer_blocks):
        block.forward = lambda hidden_states, encoder_hidden_states, **_: (encoder_hidden_states, hidden_states)
    expected = job()
    handle = patch(job.pipe, "dense", cache=ALWAYS)
    torch.testing.assert_close(job(), expected)
    assert len(handle.report().cached_steps) >= 6


@BOTH
@pytest.mark.parametrize(
    "offload", ["group", *(pytest.param(x, marks=pytest.mark.full) for x in ("model", "sequential"))]
)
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
    expected, passes = job(), iter(range(3))  # to the second pass of a later step

    def interrupt(*_):
        if next(passes, None) is None:
            raise KeyboardInterrupt

    hook = job.model.proj_out.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        job(latents=-job.arguments["latents"])
    hook.remove()
    assert "step" not in vars(job.pipe.scheduler)
    assert torch.equal(job(), expected)


def test_no_residual_is_left_for_the_vae_to_meet(monkeypatch):
    job, residuals, alive = small(), [], []
    at_head = block_stack.Cut.at_head

    def watched(cut, state):
        result = at_head(cut, state)
        residuals.extend(map(weakref.ref, cut.found))
        return result

    monkeypatch.setattr(block_stack.Cut, "at_head", watched)
    patch(job.pipe, "dense", cache=ALWAYS)
    job(callback_on_step_end=lambda *_: alive.append(sum(each() is not None for each in residuals)) or {})
    assert alive[-2] > alive[-1] == 0


def test_first_block_refuses_a_unet_which_keeps_its_patch():
    job, _ = families.build("sd")
    handle = patch(job.pipe, {"min_tokens": 0})
    expected = job()
    with pytest.raises(MindsdError, match="does not support"):
        patch(job.pipe, cache=ALWAYS)
    job(num_inference_steps=2)
    assert torch.equal(job(), expected)
    assert handle.report().sparse_calls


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
