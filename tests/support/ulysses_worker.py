"""Run by torchrun: compares split pipelines with the same ones in one process. Arguments name the groups of cases."""

import copy
import functools
import sys
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.utils import is_peft_version
from torch._dynamo.testing import CompileCounter
from torch.distributed.tensor import DTensor

from mindsd_kit import MindsdError, load_config, patch, unpatch
from mindsd_kit.errors import OutOfMemoryError
from mindsd_kit.models import family_of, find_modules
from mindsd_kit.parallel import groups, plans
from mindsd_kit.patching.features.sharded_weights import OLDEST_TORCH_FOR_INT8
from mindsd_kit.quantization import quantize
from tests.patching import test_companions as companions
from tests.support import examples, families, oracle, pipelines

RANKS = groups.world_size()
CONFIG = {"sparsity": 0.7, "dense_first_steps": 1, "min_tokens": 0, "strict": True}
FIXED = {**CONFIG, "method": "window", "sparsity": 0.5}  # a plan that does not depend on the values
SPLIT, GUIDED = {"ulysses": RANKS}, {"ulysses": RANKS // 2, "guidance_parallel": True}
SHARDED = {"shard_weights": True}
CACHES = [{"budget": 0.5}, {"method": "replay", "threshold": 0.5}, {"method": "first_block", "threshold": 0.5}]


def compare(job, keys=SPLIT, config=CONFIG, **call):
    call = {"num_inference_steps": 3, **call}
    plain = job(**call) if "cache" not in config or "method" not in config else None
    with patch(job.pipe, config) as handle:
        expected, alone = job(**call), handle.report()
    with patch(job.pipe, config, **keys) as handle:
        result, report = job(**call), handle.report()
    # Rounding may change an adaptive plan. Then the split run only has to be far closer to it than dense is.
    limit = 1e-5 if "method" in config else max(0.05 * oracle.error(plain, expected), 2e-6)
    assert (error := oracle.error(result, expected)) < limit, (error, limit, config)
    assert (report.sparse_calls, report.dense_calls) == (alone.sparse_calls, alone.dense_calls)
    assert (report.passes_asked, report.passes_run) == (alone.passes_asked, alone.passes_run)
    assert (report.computed_steps, report.cached_steps) == (alone.computed_steps, alone.cached_steps)
    assert (report.work or 0) == pytest.approx(alone.work or 0, rel=0.02)
    assert [note for note in report.notes if note not in alone.notes and "compiled" not in note] == [
        f"covers {RANKS} ranks"
    ]
    everyones = [None] * RANKS
    dist.all_gather_object(everyones, result)
    assert all(torch.equal(each, result) for each in everyones)
    assert plain is None or torch.equal(job(**call), plain)
    return report


def build(name):
    """With four heads, so that four ranks have one each."""
    job = families.build(name)[0]
    for part, model in job.pipe.components.items():
        if family_of(model):
            wider = {"model_dim": 64} if name == "kandinsky" else {"num_attention_heads": 4}
            wider |= {"cross_attention_dim": 64} if name.startswith("ltx") else {}
            model = type(model).from_config({**model.config, **wider}).eval()
            for weight in model.parameters():  # Some gates start at zero, and attention would have no effect.
                if not weight.any():
                    torch.nn.init.normal_(weight, std=0.1)
            if name == "mochi":
                torch.nn.init.normal_(model.pos_frequencies)
            setattr(job.pipe, part, model)
    if (vae := getattr(job.pipe, "vae", None)) is not None:  # It would take most of the time, on the same images.
        encode, encoded = vae.encode, {}
        vae.encode = lambda x: encoded.get(key := x.numpy().tobytes()) or encoded.setdefault(key, encode(x))
    return job


def guided(name="wan"):
    job = build(name)
    texts = {key: x for key, x in job.arguments.items() if key.startswith(("prompt_", "pooled_prompt_"))}
    job.arguments.update({f"negative_{key}": -x if x.is_floating_point() else x for key, x in texts.items()})
    if name == "hunyuan_video_15":
        job.pipe.guider = diffusers.ClassifierFreeGuidance(guidance_scale=3.0)
    elif name in ("flux", "qwen_image", "hunyuan_video"):
        job.arguments["true_cfg_scale"] = 3.0
    else:
        job.arguments["guidance_scale"] = 3.0
    return job


class OwnLoop(diffusers.WanPipeline):
    """It names no branch, passes arguments by position, and changes the first result before the second call."""

    def between_calls(self, step, latents):
        return latents

    @torch.no_grad()
    def __call__(self, latents, prompt_embeds, negative_prompt_embeds, num_inference_steps, **_):
        self.scheduler.set_timesteps(num_inference_steps)
        for step, t in enumerate(self.scheduler.timesteps):
            noise = self.transformer(latents, t[None], prompt_embeds).sample.mul_(3)
            noise -= 2 * self.transformer(self.between_calls(step, latents), t[None], negative_prompt_embeds).sample
            latents = self.scheduler.step(noise, t, latents)[0]
        return (latents,)


def own_loop(between_calls=None):
    job = guided()
    job.pipe = OwnLoop(**job.pipe.components)
    if between_calls is not None:
        job.pipe.between_calls = between_calls
    return job


FAMILIES = [
    *("wan", "wan_i2v", "wan_vace", "wan_animate", "chrono_edit", "skyreels"),
    *("hunyuan_video", "hunyuan_video_15", "framepack", "cogvideox", "cogvideox_15"),
    *("ltx", "ltx_condition", "ltx_2", "minimax_h3", "kandinsky", "cosmos", "mochi"),
    *("flux", "flux_kontext", "flux_2", "qwen_image"),
]
ODD = {"height": 16 * 7, "width": 16 * 9, "latents": None}  # 189 tokens in three frames


def quick():
    yield lambda: compare(build("wan_two_experts"), **ODD, num_inference_steps=4)
    yield lambda: compare(build("wan_ti2v"), **ODD)
    yield lambda: compare(build("flux"), **ODD)  # odd text, and an odd image
    yield lambda: compare(build("hunyuan_video_15"), **ODD)
    yield lambda: side_by_side(guided())
    yield lambda: side_by_side(own_loop())
    yield wrong_predictions
    yield lambda: sharded(SPLIT)
    yield lambda: cached(build("wan"), SPLIT, CACHES[0])
    yield failing_together
    yield refusals


def example():
    """It ends the process group, so it comes last."""
    yield lambda: examples.run("several_devices", pipelines.complete_wan())


def every_family():
    for name in FAMILIES:
        yield functools.partial(family, name)
    for name in ("wan", "flux", "qwen_image"):
        yield functools.partial(plan_from_diffusers, name)
    yield token_replace
    yield whole_passes


def family(name):
    job = build(name)
    shares = []
    attention = find_modules(job.model, family_of(job.model).self_attention)[-1]
    attention.register_forward_hook(
        lambda _, x, out: shares.append((out[0] if isinstance(out, tuple) else out).shape[1])
    )
    compare(job)
    assert min(shares) < 0.7 * max(shares)
    compare(job, config=FIXED)
    if name not in ("wan_i2v", "chrono_edit", "cogvideox_15", "ltx_condition", "flux_kontext"):  # as their siblings
        cached(job, SPLIT, CACHES[0])
        if name != "kandinsky":
            cached(job, SPLIT, {**CACHES[2], "threshold": 1.0})
    if name in ("hunyuan_video", "mochi", "skyreels", "qwen_image"):
        compare(job, **ODD)


def plan_from_diffusers(name):
    """As for a family that a user has registered with `parallel=True`."""
    with mock.patch.dict(plans.PLANS, clear=True):
        compare(build(name))


def token_replace():
    job = build("hunyuan_video")
    config = {**job.model.config, "image_condition_type": "token_replace"}
    job.pipe.transformer = type(job.model).from_config(config).eval()
    compare(job, **ODD)


def whole_passes():
    job = build("skyreels_forcing")
    with patch(job.pipe, CONFIG, strict=False):
        expected = job()
    with patch(job.pipe, CONFIG, **SPLIT, strict=False) as handle:
        oracle.assert_matches(job(), expected)
        assert "enable_diffusion_forcing cannot be split" in str(handle.report())


def combinations():
    for cache in CACHES:
        yield functools.partial(cached, guided(), SPLIT, cache)
        yield functools.partial(cached, guided("wan_two_experts"), GUIDED, cache)
    for change in ("load_lora", "model_offload", "group_offload", "fuse_qkv", "attention_broadcast", "taylor_seer"):
        yield functools.partial(changed, getattr(companions, change))
    yield functools.partial(changed, lambda job: quantize(job.pipe, "int8"))
    yield lambda: compare(build("wan"), config={**CONFIG, "precision": "8bit", "backend": "reference"})
    yield lora_on_the_head
    yield compiled
    yield functools.partial(compiled, "hunyuan_video", graphs=2)
    yield users_own_compilation
    yield everything_at_once
    yield users_own_split


def cached(job, keys, cache):
    report = compare(job, keys, {**FIXED, "cache": cache}, num_inference_steps=12)
    assert report.cached_steps


def changed(change):
    job = build("wan")
    change(job)
    with patch(job.pipe, CONFIG):
        expected = job()
    with patch(job.pipe, CONFIG, **SPLIT):
        assert oracle.error(job(), expected) < 2e-4
        assert torch.equal(job(), job())


def lora_on_the_head():
    job = build("flux")
    head = job.model.proj_out
    weights = {"A": torch.randn(2, head.in_features) / 4, "B": torch.randn(head.out_features, 2) / 4}
    with patch(job.pipe, method="dense", **SPLIT):
        before = job()
        job.pipe.load_lora_weights({f"transformer.proj_out.lora_{side}.weight": x for side, x in weights.items()})
        result, copied = job(), copy.deepcopy(job)
    oracle.assert_matches(result, job())
    assert torch.equal(copied(), result)
    assert oracle.error(result, before) > 1e-3


def guidance():
    for name in ("qwen_image", "hunyuan_video", "flux"):
        yield lambda name=name: side_by_side(guided(name))
    for name in ("wan_ti2v", "wan_i2v", "wan_vace", "hunyuan_video_15"):
        yield lambda name=name: side_by_side(guided(name), with_cache=False)
    yield lambda: compare(guided(), GUIDED)
    yield lambda: compare(guided("wan_two_experts"), {**GUIDED, **SHARDED}, FIXED, num_inference_steps=4)
    yield four_calls_in_a_step
    yield guidance_that_stops
    yield changes_that_no_argument_shows
    yield taylor_seer_keeps_its_branches_apart


def calls_on_this_rank(job, keys=GUIDED, **call):
    """Checks the result against the unpatched pipeline's, and returns how often the model really ran."""
    expected, runs = job(**call), []
    with patch(job.pipe, "dense", **keys) as handle, job.model.register_forward_hook(lambda *_: runs.append(None)):
        assert oracle.error(job(**call), expected) < 1e-5
    return len(runs), str(handle.report())


def side_by_side(job, with_cache=True):
    runs, report = calls_on_this_rank(job, num_inference_steps=4)
    assert (runs, "not run in parallel" in report) == (2 + 3, False)
    if with_cache:
        cached(job, GUIDED, CACHES[0])


def four_calls_in_a_step():
    """A loop of the user's own around a bare model, which denoises a video in two tiles."""
    job, runs = guided(), []
    texts = job.arguments["prompt_embeds"], job.arguments["negative_prompt_embeds"]

    @torch.no_grad()
    def denoise():
        latents = job.arguments["latents"]
        for t in torch.tensor([[900.0], [600.0], [300.0]]):
            tiles = [[job.model(tile, t, text).sample for text in texts] for tile in latents.chunk(2, dim=3)]
            latents = latents - 0.3 * torch.cat([3 * good - 2 * bad for good, bad in tiles], dim=3)
        return latents

    expected = denoise()
    with patch(job.model, "dense", **GUIDED), job.model.register_forward_hook(lambda *_: runs.append(None)):
        assert oracle.error(denoise(), expected) < 1e-5
    assert len(runs) == 4 + 2 * 2


def wrong_predictions():
    """One wrong guess is paid for with its own step and the next two, in which the pattern is learned and confirmed."""
    job = own_loop(lambda step, latents: latents + (step == 2))
    runs, report = calls_on_this_rank(job, num_inference_steps=7)
    assert (runs, "could not be predicted" in report) == (2 + 1 + 2 + 2 + 2 + 1 + 1, True)


def changes_that_no_argument_shows():
    def without_lora(step, latents):
        job.pipe.disable_lora()
        return latents

    job = own_loop(without_lora)
    companions.load_lora(job)
    step = job.pipe.scheduler.step
    job.pipe.scheduler.step = lambda *args: (job.pipe.enable_lora(), step(*args))[1]
    assert calls_on_this_rank(job, num_inference_steps=3)[0] == 6

    job = own_loop(lambda step, latents: latents.mul_(0.9))  # the same tensor, with other values
    job.pack = torch.clone
    assert calls_on_this_rank(job, num_inference_steps=3)[0] == 6

    def with_hook(step, latents):  # as diffusers' guiders skip a layer
        hook = job.model.blocks[1].register_forward_hook(lambda _, args, __: (hook.remove(), args[0])[1])
        return latents

    job = own_loop(with_hook)
    assert calls_on_this_rank(job, num_inference_steps=3)[0] == 6


def taylor_seer_keeps_its_branches_apart():
    job = guided()
    companions.taylor_seer(job)
    assert calls_on_this_rank(job, num_inference_steps=6)[0] == 7


def guidance_that_stops():
    def stop(pipe, step, *_):
        pipe._guidance_scale = 3.0 if step < 6 else 1.0
        return {}

    job, call = guided(), {"callback_on_step_end": stop, "num_inference_steps": 12}
    with patch(job.pipe, FIXED, cache=CACHES[0]):
        expected = job(**call)
    with patch(job.pipe, FIXED, cache=CACHES[0], **GUIDED) as handle:
        assert oracle.error(job(**call), expected) < 1e-5
        assert "call the model only once" in str(handle.report())


def sharding():
    yield lambda: sharded({})
    yield lambda: sharded(GUIDED, cache=CACHES[0])
    if torch.__version__ >= OLDEST_TORCH_FOR_INT8:
        yield lambda: sharded({}, change=lambda pipe: quantize(pipe, "int8"), cache=CACHES[2])
    yield lambda: sharded(SPLIT, compile=True)
    yield parts_of_a_sharded_text_encoder
    yield lora_on_sharded_weights
    for name in families.BUILDERS:
        if name not in ("qwen_image_edit", "wan_i2v", "chrono_edit", "ltx_condition", "flux_kontext"):  # as siblings
            yield functools.partial(sharded_family, name)


def bytes_held(model):
    return sum((x.to_local() if isinstance(x, DTensor) else x).untyped_storage().nbytes() for x in model.parameters())


def sharded(keys, change=lambda pipe: None, **config):
    pipe = pipelines.complete_wan()
    pipe.transformer = build("wan").model
    change(pipe)
    job = pipelines.Job(pipe, prompt="a cat", negative_prompt="a dog", height=64, width=96, num_frames=5)
    job.arguments.update(max_sequence_length=16, num_inference_steps=10 if "cache" in config else 2)
    models, compiler = (pipe.transformer, pipe.text_encoder), functools.partial(torch.compile, backend="eager")
    whole = list(map(bytes_held, models))
    with patch(pipe, FIXED, cache=config.get("cache")):
        expected = job()
    with mock.patch.object(torch, "compile", compiler), patch(pipe, FIXED, **config, **keys, **SHARDED):
        assert oracle.error(job(), expected) < 1e-5
    for model, before in zip(models, whole, strict=True):
        assert bytes_held(model) <= 1.05 * before / RANKS
    with patch(pipe, FIXED, cache=config.get("cache"), **keys, **SHARDED):
        assert oracle.error(job(), expected) < 1e-5
    with pytest.raises(MindsdError, match=f"already sharded over {RANKS} ranks"):
        patch(pipe)


def sharded_family(name):
    job = families.build(name)[0]
    expected = job(num_inference_steps=2)
    with patch(job.pipe, "dense", **SHARDED):
        assert oracle.error(job(num_inference_steps=2), expected) < 1e-5, name


@torch.no_grad()
def parts_of_a_sharded_text_encoder():
    pipe, ids = pipelines.complete_flux(), torch.tensor([[3, 4, 1]])

    def results():
        clip, t5 = pipe.text_encoder, pipe.text_encoder_2
        states = clip(ids, output_hidden_states=True).hidden_states
        return [t5.encoder(ids)[0], t5(ids)[0], getattr(clip, "text_model", clip).final_layer_norm(states[-2])]

    expected = results()
    with patch(pipe, "dense", **SHARDED):
        assert all(map(torch.equal, results(), expected))


def lora_on_sharded_weights():
    job = build("wan")
    plain = job()
    torch.manual_seed(0)
    companions.load_lora(job)
    expected = job()
    with patch(job.pipe, "dense", **SHARDED):
        assert oracle.error(job(), expected) < 1e-5
        job.pipe.unload_lora_weights()
        assert oracle.error(job(), plain) < 1e-5
        if is_peft_version(">=", "0.22"):
            torch.manual_seed(0)
            companions.load_lora(job)
            assert oracle.error(job(), expected) < 1e-5


def compiled(name="wan", graphs=1):
    """One graph for each class of block, whether or not the tokens divide."""
    torch.compiler.reset()
    counter = CompileCounter()
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True)):
        job = build(name)
        compare(job, {**SPLIT, "compile": True}, {**FIXED, "cache": CACHES[0]}, num_inference_steps=12)
        compare(job, {**SPLIT, "compile": True}, **ODD)
    assert counter.frame_count == graphs, counter.frame_count


def users_own_compilation():
    torch.compiler.reset()
    plain, blocks, whole = build("wan"), build("wan"), build("wan")
    with patch(plain.pipe, FIXED):
        expected = plain()
    blocks.model.compile_repeated_blocks(fullgraph=True, backend="eager")
    whole.pipe.transformer = torch.compile(whole.model, backend="eager")
    for job in (blocks, whole):
        with patch(job.pipe, FIXED, **SPLIT) as handle:
            oracle.assert_matches(job(), expected)
            assert handle.report().notes == (f"covers {RANKS} ranks",)


def everything_at_once():
    job = guided()
    companions.load_lora(job)
    companions.model_offload(job)
    config, keys = {**CONFIG, "cache": CACHES[0], "max_error": 0.05}, GUIDED if RANKS > 2 else SPLIT
    backend = "inductor" if RANKS == 2 else "aot_eager"  # Inductor takes a minute on each rank.
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=backend)):
        compare(job, {**keys, "compile": True}, config, num_inference_steps=12)


def users_own_split():
    for job, text in ((build("wan"), 11), (build("qwen_image"), 8), (build("flux"), 8)):
        job.arguments.update({key: x[:, :text] for key, x in job.arguments.items() if key.startswith("prompt_embeds")})
        with patch(job.pipe, CONFIG, cache=CACHES[2]) as handle:
            expected, alone = job(), handle.report()
        with mock.patch.object(torch.accelerator, "device_count", return_value=1):
            job.model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=RANKS))
        handle = patch(job.pipe, CONFIG, cache=CACHES[2])
        assert oracle.error(job(), expected) < 1e-4
        assert (handle.report().sparse_calls, handle.report().notes) == (alone.sparse_calls, (f"covers {RANKS} ranks",))
        with pytest.raises(MindsdError, match="enable_parallelism was already called"):
            patch(job.pipe, **SPLIT)
    job.model.set_attn_processor(FluxAttnProcessor())
    with pytest.raises(MindsdError, match="load adapters first"):
        job()


def failing_together():
    for keys, failing, at in ((SPLIT, 1, 2), (GUIDED, 0, 1), (GUIDED, RANKS - 1, 3), ({**GUIDED, **SHARDED}, 1, 3)):
        job, passes = guided(), []

        def fail(*_, failing=failing, at=at, passes=passes):
            passes.append(None)
            if dist.get_rank() == failing and len(passes) == at:
                raise OutOfMemoryError("no room")

        with patch(job.pipe, CONFIG, **keys):
            expected, peers = job(), groups.peers_of(load_config(**keys))
            job.model.blocks[1].register_forward_pre_hook(fail)
            with pytest.raises(OutOfMemoryError, match="no room"), peers.failing_together():
                job()
            with peers.failing_together():
                assert torch.equal(job(), expected)


def refusals():
    job = build("wan")
    patch(job.pipe, CONFIG, **SPLIT)
    with pytest.raises(MindsdError, match="got different `hidden_states`; give each the same"):
        job(latents=job.arguments["latents"] * (-1 if dist.get_rank() == 1 else 1))
    with patch(guidance := guided().pipe, **GUIDED), pytest.raises(MindsdError, match="different `encoder_hidden"):
        guidance(**{**job.arguments, "prompt_embeds": job.arguments["prompt_embeds"][:, dist.get_rank() == 1 :]})
    companions.first_block_cache(job)
    for action in (job, lambda: patch(job.pipe, **SPLIT), lambda: patch(job.pipe, guidance_parallel=True)):
        with pytest.raises(MindsdError, match="would let each rank skip other steps"):
            action()
    job.model.disable_cache()
    job.model.blocks[1].attn1.set_processor(lambda attn, x, *_: attn.to_v(x))
    with pytest.raises(MindsdError, match="layer 1 of transformer cannot be split"):
        job()
    unpatch(job.pipe)


if __name__ == "__main__":
    groups.start_processes()
    for name in sys.argv[1:]:
        for case in globals()[name]():
            print(case, file=sys.stderr)
            case()
    print("all compared")
